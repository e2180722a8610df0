"""Real measurements with their errors, to try the library on. Nothing is downloaded."""

from importlib.resources import files

import numpy as np
from sklearn.utils import Bunch

__all__ = ["load_dwarf_galaxies"]


def load_dwarf_galaxies(*, as_frame: bool = False) -> Bunch:
    """Load the brightness, velocity dispersion and metallicity of 68 dwarf galaxies.

    The table is as astronomers keep it, with errors below and above each value, upper limits and
    gaps. It comes from A. B. Pace's `Local Volume Database
    <https://github.com/apace7/local_volume_database>`_, under CC0. If you use it, cite the
    database's overview paper and link to its repository.

    No column is a target, so there is no ``return_X_y``: `AttachErrors` picks the columns.

    Parameters
    ----------
    as_frame : bool, default=False
        Whether to return the table as a pandas DataFrame, indexed by the galaxies' names.

    Returns
    -------
    dataset : sklearn.utils.Bunch
        With these attributes.

        data : ndarray or DataFrame of shape (68, 10)
            The values, errors and limits, with NaN for a blank.
        feature_names : list of str
            The names of its columns.
        names : ndarray of shape (68,)
            The names of the galaxies.
        frame : DataFrame or None
            With ``as_frame=True``, the same as ``data``.
        DESCR : str
            The meaning and unit of each column, and the credit.

    Examples
    --------
    >>> from hetmix_sklearn.datasets import load_dwarf_galaxies
    >>> dwarfs = load_dwarf_galaxies()
    >>> dwarfs.data.shape, dwarfs.feature_names[:3]
    ((68, 10), ['M_V', 'M_V_em', 'M_V_ep'])
    """
    folder = files(__name__)
    header, *lines = (folder / "dwarf_galaxies.csv").read_text("utf-8").splitlines()
    columns = header.split(",")[1:]
    names = np.loadtxt(lines, dtype=str, delimiter=",", usecols=0)
    data, frame = np.genfromtxt(lines, delimiter=",", usecols=range(1, len(columns) + 1)), None
    if as_frame:
        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError(
                "as_frame=True needs pandas. Install it, or use the array of as_frame=False."
            ) from error
        data = frame = pd.DataFrame(data, index=pd.Index(names, name="name"), columns=columns)
    description = (folder / "dwarf_galaxies.txt").read_text("utf-8")
    return Bunch(data=data, feature_names=columns, names=names, frame=frame, DESCR=description)
