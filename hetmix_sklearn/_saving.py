"""The format of saved estimators.

A saved estimator is its public class path and its ``__dict__``: constructor parameters, fitted
attributes and, in the mixtures, ``_state``. A change to the meaning or the names of any of them
raises `FORMAT`, and adds the step from the old format to `Saved.__setstate__`.
"""

from typing import Any

FORMAT = 1


class Saved:
    """Adds the format's number to the state that pickle, joblib and skops store."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_format": FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (found := state.pop("_format")) > FORMAT:
            raise ValueError(
                f"This {type(self).__name__} was saved in format {found}, and this release of "
                f"hetmix_sklearn reads formats up to {FORMAT}. Upgrade hetmix_sklearn."
            )
        vars(self).update(state)
