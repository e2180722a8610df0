"""The real data sets, and the independent results for them, from the folder beside the checkout."""

import json
import os
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from hetmix_sklearn import AttachErrors, PropagateErrors

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def _path(name):
    if not DATA.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "the reference data (../shared/data) are absent"
        )
    return DATA / name


def table(name):
    return np.genfromtxt(_path(f"{name}.csv"), delimiter=",", names=True)


@cache
def reference(case):
    files = (json.loads(_path(f"{more}references.json").read_text()) for more in ("", "more_"))
    return next(file["cases"][case] for file in files if case in file["cases"])


def real_job(case):
    return json.loads(_path("real_jobs.json").read_text())["cases"][case]


def quine():
    """Dummies, named as R names them, and the days absent."""
    rows = pd.read_csv(_path("quine.csv"))
    dummies = pd.get_dummies(rows.drop(columns="Days"), prefix_sep="", drop_first=True)
    return dummies, rows["Days"]


def dwarfs():
    """Absolute magnitudes, and the logarithms of velocity dispersions or of their upper limits."""
    rows = pd.read_csv(_path("dwarf_galaxies.csv")).dropna(
        subset=["vlos_sigma", "vlos_sigma_ul"], how="all"
    )
    # The reference takes the limits as hard ones.
    rows = rows.fillna({"vlos_sigma_em": 0, "vlos_sigma_ep": 0})
    # It also takes each pair of errors for one normal error.
    for name in "M_V", "vlos_sigma":
        rows[f"{name}_error"] = (rows[f"{name}_em"] + rows[f"{name}_ep"]) / 2
    attach = AttachErrors(
        ["M_V", "vlos_sigma"],
        std=["M_V_error", "vlos_sigma_error"],
        upper_limit={"vlos_sigma": "vlos_sigma_ul"},
    )
    logarithm = FunctionTransformer(
        lambda table: table.assign(vlos_sigma=np.log10(table.vlos_sigma))
    )
    return make_pipeline(attach, PropagateErrors(logarithm, linearize=True)).fit_transform(rows)


def best_known(case):
    return max(
        reference(case)["reference"]["loglik"], reference(case)["scipy_check"]["best_loglik_found"]
    )


def gaia(features):
    rows = table("gaia_ngc2323")
    errors = np.column_stack([rows[f"{name}_error"] for name in features])
    covariances = errors[:, :, None] * errors[:, None, :]
    for a, first in enumerate(features):
        for b, second in enumerate(features):
            if f"{first}_{second}_corr" in rows.dtype.names:
                covariances[:, a, b] *= rows[f"{first}_{second}_corr"]
                covariances[:, b, a] = covariances[:, a, b]
    return np.column_stack([rows[name] for name in features]), covariances


def measured(case):
    """Values and error variances."""
    name = reference(case)["file"].removesuffix(".csv")
    rows = table(name)
    if name == "gaia_ngc2323":
        return gaia(["pmra", "pmdec", "parallax"][: 3 if "3d" in case else 2])
    if name == "berkey1998":
        errors = [[rows["var_pd"], rows["cov_pd_al"]], [rows["cov_pd_al"], rows["var_al"]]]
        return np.c_[rows["pd"], rows["al"]], np.array(errors).T
    if name == "faithful":
        return np.c_[rows["eruptions"], rows["waiting"]], None
    if name == "galaxies":
        return rows["velocity"][:, None] / 1000, None
    if name == "radon_us_counties":
        return rows["mean"], rows["var_of_mean"]
    if "se" in rows.dtype.names:
        value = rows[rows.dtype.names[0]]
        return np.log(value), (rows["se"] / value) ** 2
    return rows["yi"], rows["vi"]


def regression(case):
    """Constructor parameters, X, y and the keywords of fit."""
    rows = table(reference(case)["file"].removesuffix(".csv"))
    if case.startswith("seizure"):
        treated, log_day = rows["Treatment"], np.log(rows["Day"])
        X = np.c_[treated, log_day, treated * log_day]
        return (
            {"n_components": 2, "family": "poisson"},
            X,
            rows["Seizures"],
            {"offset": np.log(rows["Hours"])},
        )
    if case.startswith("npreg_gaussian"):
        return {"n_components": 2}, np.c_[rows["x"], rows["x"] ** 2], rows["yn"], {}
    if case.startswith("npreg_poisson"):
        return {"n_components": 2, "family": "poisson"}, rows["x"][:, None], rows["yp"], {}
    if case.startswith("betablocker"):
        shared = [0] if "shared" in case else None
        parameters = {"n_components": 3, "family": "binomial", "shared_features": shared}
        keywords = {"trials": rows["Total"], "groups": rows["Center"]}
        return parameters, rows["Treatment"][:, None], rows["Deaths"], keywords
    if case.startswith("tonedata"):
        return {"n_components": 2}, rows["stretchratio"][:, None], rows["tuned"], {}
    return (
        {},
        rows[case.partition("_k1_")[2]][:, None],
        rows["yi"],
        {"sample_error_var": rows["vi"]},
    )


def gaussian_parameters(case):
    """The constructor's parameters for a case of `measured`."""
    results, kind = reference(case)["reference"], case.rpartition("_")[2]
    parameters = {"n_components": len(results.get("weights", [1]))}
    if kind in ("tied", "diag", "spherical"):
        parameters["covariance_type"] = kind
    if kind == "variance":
        parameters["fixed_covariances"] = results["variances"][0]
    return parameters
