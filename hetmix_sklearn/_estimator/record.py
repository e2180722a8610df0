"""What a fitted estimator remembers beside its public attributes."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from .._data.units import Units
from .._inference.calibration import Calibration
from .._typing import Arrays


@dataclass(frozen=True, kw_only=True)
class Record:
    """The part that all models have. Each adds its own fields in a subclass.

    The defaults describe an estimator that has seen no rows. They also stand in for the fields
    that an older file lacks, so a new field's default must leave such a model as it was.

    Attributes
    ----------
    model_type : str
        The variant of the model, which a warm start must keep.
    units, y_unit
        Those of the training rows, to which new rows are converted.
    limit_var
        The variances that stand in for the blank errors of limits.
    keywords : dict
        For each per-row keyword, whether the fit had it.
    laws : tuple of str
        The names of the error laws that the rows had.
    scales : pair of lists of str
        The `scales_of` the columns of X and of y.
    weighted, sampling : bool
        Whether the rows had weights, and whether those were sampling weights.
    free : dict of arrays
        Masks of the estimates that were fitted.
    at_maximum : bool
        False for a large fit that stopped within sampling noise.
    reml : bool
        Whether the restricted likelihood was maximised.
    held : dict of arrays
        Masks of the coefficients that were fixed, if any were.
    penalty : float
        What a regularization, a prior or REML took off the log-likelihood.
    unbounded : bool
        Whether the model has found some estimates to be arbitrary.
    bootstrap : str
        The kind of the replicates.
    checks : dict
        The concerns that the checks of fit raised.
    calibration : Calibration or None
        What intervals need, if the fit has standard errors.
    typical_error_var : float or None
        The variance against which I² sets a fitted spread, in the user's units.
    """

    nested: ClassVar[dict[str, type]] = {"calibration": Calibration}
    """The fields that hold a named tuple, which is saved as a dict."""
    for_warm_start: ClassVar[tuple[str, ...]] = ("units", "y_unit")

    model_type: str = ""
    units: Units | None = None
    y_unit: str | None = None
    limit_var: Any = None
    keywords: dict[str, bool] = field(default_factory=dict)
    laws: tuple[str, ...] = ()
    scales: tuple[Any, Any] = (), ()
    weighted: bool = False
    sampling: bool = False
    free: Arrays = field(default_factory=dict)
    at_maximum: bool = True
    reml: bool = False
    held: Arrays = field(default_factory=dict)
    penalty: float = 0.0
    unbounded: bool = False
    bootstrap: str = ""
    checks: dict[str, str] = field(default_factory=dict)
    calibration: Calibration | None = None
    typical_error_var: float | None = None

    def saved(self) -> dict[str, Any]:
        """The fields as plain arrays, numbers and dicts, which name no class of this package."""
        plain = vars(self).copy()
        return plain | {name: plain[name] and plain[name]._asdict() for name in self.nested}

    @classmethod
    def completed(cls, saved: dict[str, Any]) -> dict[str, Any]:
        """What an older file has `saved`, with every field and nothing else."""
        return {name: saved.get(name, default) for name, default in vars(cls()).items()}

    @classmethod
    def opened(cls, saved: dict[str, Any]) -> Self:
        """The record that was `saved`. Methods open it often, so it skips the slow constructor."""
        record = object.__new__(cls)
        nested = {name: saved[name] and kind(**saved[name]) for name, kind in cls.nested.items()}
        vars(record).update(saved | nested)
        return record

    def carried_over(self) -> Self:
        """What a warm start keeps of the record, although its rows may be others."""
        return type(self)(**{name: getattr(self, name) for name in self.for_warm_start})
