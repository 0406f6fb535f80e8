"""A file to copy: does the answer depend on what attention reads from a role's tokens?"""

from argparse import Namespace
from typing import Any

import mechtask as mt


def negated(role: Any) -> Any:
    """Attention goes where it went, and brings back the opposite."""

    def negate(values: Any, site: Any) -> Any:
        # `site.at` lines up with `values`, whatever the batch, the padding and the cache.
        return values.where(~site.at(role), -values)

    # Stored results are reused under the key, so change it whenever you change the function.
    return mt.hook("v", negate, key=f"negate {role}, version 1", per_position=True)


def tables(options: Namespace) -> "list[mt.Comparison]":
    rows = {
        "Normal ICL": None,
        "Labels negated": negated(mt.LABEL),
        "Stopwords negated": negated(mt.STOPWORD),
        "Content negated": negated(mt.CONTENT),
    }
    controls = {"Labels hidden": mt.knockout(mt.LABEL)}
    return [mt.Comparison("Negated values", rows, controls)]


experiment = mt.Experiment(__doc__, tables, sample_size=(2, 25))

if __name__ == "__main__":
    experiment.main()
