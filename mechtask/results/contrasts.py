"""Paired differences as rows of a frame, with Holm's correction."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from mechtask.results import estimates
from mechtask.results.frames import NAMES
from mechtask.results.statistics import holm
from mechtask.results.versions import version_of

INTERVAL = ["estimate", "low", "high"]
DIFFERENCE = ["difference", "difference_low", "difference_high"]


def contrast(
    conditions: dict[str, pd.DataFrame], name: str, baseline: str, metric: str
) -> dict[str, Any]:
    """The baseline's own row has no difference, and counts as no test."""
    if name == baseline or baseline not in conditions:
        return dict.fromkeys([*DIFFERENCE, "p"], np.nan) | {"same_cells": True}
    pair = conditions[name], conditions[baseline]
    difference = estimates.difference_of(*pair, metric)
    return estimates.interval(difference, "difference") | {
        "p": float(difference.p),
        "same_cells": estimates.same_cells(*pair),
    }


def corrected(records: list[dict[str, Any]], columns: list[str], family: list[str]) -> pd.DataFrame:
    frame = pd.DataFrame(records, columns=columns)
    # Two rows that show one condition are one test.
    tests = frame.drop_duplicates(NAMES)
    families = tests.groupby([*family, version_of(tests["task"])])
    tests = tests[NAMES].assign(p_holm=families["p"].transform(holm))
    return _warn_if_unlike(frame.drop(columns="p_holm").merge(tests, how="left")[columns])


def differences(
    pairs: dict[tuple[str, str], tuple[pd.DataFrame, pd.DataFrame]], names: list[str], metric: str
) -> pd.DataFrame:
    records = [
        (*key, *estimates.difference_of(a, b, metric), estimates.same_cells(a, b))
        for key, (a, b) in pairs.items()
    ]
    return _warn_if_unlike(pd.DataFrame(records, columns=[*names, *INTERVAL, "p", "same_cells"]))


def _warn_if_unlike(frame: pd.DataFrame) -> pd.DataFrame:
    if not frame["same_cells"].all():
        warnings.warn(
            "Some compared rows differ in their seeds or examples (see `same_cells`). Differences "
            "use only those that both sides have. Run all conditions at one size to mend this.",
            stacklevel=4,
        )
    return frame
