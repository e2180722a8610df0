"""Real measurements with their errors, to try the library on."""

import csv
from os import PathLike
from pathlib import Path

import numpy as np
from sklearn.datasets import fetch_file, get_data_home
from sklearn.utils import Bunch

__all__ = ["load_dwarf_galaxies"]

_URL = (
    "https://raw.githubusercontent.com/apace7/local_volume_database/"
    "24faf851cee237ce28132e7f4a2cf1dfd9b14114/data/dwarf_mw.csv"
)
_SHA256 = "6970dea6a1c29f9eeb42f3f894dccf7cfc0483e44ddb51de9fa0ecc90b18fa5f"
_COLUMNS = (
    "M_V",
    "M_V_em",
    "M_V_ep",
    "vlos_sigma",
    "vlos_sigma_em",
    "vlos_sigma_ep",
    "vlos_sigma_ul",
    "metallicity_spectroscopic",
    "metallicity_spectroscopic_em",
    "metallicity_spectroscopic_ep",
)
_DESCRIPTION = """\
Dwarf galaxies of the Milky Way
===============================

68 satellite galaxies of the Milky Way, one to a row. A blank is a value that the table lacks.

name                        The galaxy's name.
M_V                         Absolute magnitude in the V band. More negative is brighter.
vlos_sigma                  Dispersion of the stars' line-of-sight velocities, in km/s.
vlos_sigma_ul               An upper limit on it, in km/s, where none was resolved. Most of the
                            limits are at 95% confidence.
metallicity_spectroscopic   Mean [Fe/H] from spectra, in dex.
*_em, *_ep                  The errors below and above each value, as distances from it.

Source: these columns of data/dwarf_mw.csv in the Local Volume Database by A. B. Pace,
https://github.com/apace7/local_volume_database, at commit 24faf85.

Licence: CC0 1.0. If you use the data, its author asks that you cite the database's overview paper
and link to the repository, which also has the source of each measurement.
"""


def _cached_table(data_home: str | PathLike[str] | None) -> Path:
    """The path of the database's file, which is downloaded unless it is there."""
    path = Path(get_data_home(data_home), "hetmix_sklearn", "dwarf_mw.csv")
    path.parent.mkdir(exist_ok=True)
    try:
        return fetch_file(_URL, path.parent, path.name, sha256=_SHA256)
    except OSError as error:
        raise OSError(
            f"The table of dwarf galaxies could not be downloaded ({error}). Get {_URL} on a "
            f"machine that has a network, and save it, unchanged, as {path}"
        ) from error


def load_dwarf_galaxies(
    *, as_frame: bool = False, data_home: str | PathLike[str] | None = None
) -> Bunch:
    """Load the brightness, velocity dispersion and metallicity of 68 dwarf galaxies.

    The table is as astronomers keep it, with errors below and above each value, upper limits and
    gaps. It comes from A. B. Pace's `Local Volume Database
    <https://github.com/apace7/local_volume_database>`_, under CC0. If you use it, cite the
    database's overview paper and link to its repository. The first call downloads it.

    No column is a target, so there is no ``return_X_y``: `AttachErrors` picks the columns.

    Parameters
    ----------
    as_frame : bool, default=False
        Whether to return the table as a pandas DataFrame, indexed by the galaxies' names.
    data_home : str or path-like, default=None
        The table is kept in the folder ``hetmix_sklearn`` of this one. None means scikit-learn's:
        the environment variable ``SCIKIT_LEARN_DATA``, or else ``~/scikit_learn_data``.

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

    Raises
    ------
    OSError
        If the download fails. The message says where to put the file.

    Examples
    --------
    >>> from hetmix_sklearn.datasets import load_dwarf_galaxies
    >>> dwarfs = load_dwarf_galaxies()  # doctest: +SKIP
    >>> dwarfs.data.shape, dwarfs.feature_names[:3]  # doctest: +SKIP
    ((68, 10), ['M_V', 'M_V_em', 'M_V_ep'])
    """
    rows = list(csv.DictReader(_cached_table(data_home).read_text("utf-8").splitlines()))
    columns = list(_COLUMNS)
    names = np.array([row["name"] for row in rows])
    data = np.array([[float(row[column] or "nan") for column in columns] for row in rows])
    frame = None
    if as_frame:
        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError(
                "as_frame=True needs pandas. Install it, or use the array of as_frame=False."
            ) from error
        data = frame = pd.DataFrame(data, index=pd.Index(names, name="name"), columns=columns)
    return Bunch(data=data, feature_names=columns, names=names, frame=frame, DESCR=_DESCRIPTION)
