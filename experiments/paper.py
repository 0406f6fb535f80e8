"""All of the paper's tables. A condition that two tables share is computed once."""

from argparse import Namespace

from mechtask.experiments import (
    formatting,
    lexical_cues,
    repetition,
    representation,
    template_parts,
    token_ablation,
)

import mechtask as mt


def tables(options: Namespace) -> "list[mt.Comparison]":
    scripts = representation, token_ablation, template_parts, lexical_cues, repetition, formatting
    return [table for script in scripts for table in script.tables(options)]


experiment = mt.Experiment(__doc__, tables, sample_size=(2, 8))

if __name__ == "__main__":
    experiment.main()
