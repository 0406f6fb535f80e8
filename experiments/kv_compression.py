"""Drop the hidden keys and values for real: accuracy, cache size and time, from 4 to 64 shots."""

from argparse import ArgumentParser, Namespace
from typing import Any

import mechtask as mt
from mechtask.cli.options import positive


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--keep", nargs="+", default=["temp", "temp+stop"], metavar="K", help="roles, as budgets")
    add("--sweep", nargs="+", type=positive, metavar="N", help="shots (default: 4 8 16 32 64)")
    add("--timed", type=int, default=16, metavar="N", help="queries to time (default: 16)")


def probe(model: Any, task: Any, options: Namespace, **run: Any) -> list[Any]:
    from mechtask.studies.compression import compression

    if options.shots != [4]:
        raise mt.MechtaskError("This experiment draws shots along an axis. Give them to --sweep.")
    return compression(model, task, options.keep, sweep=options.sweep, timed=options.timed, **run)


experiment = mt.Experiment(
    __doc__,
    probe=probe,
    add_options=add_options,
    sample_size=(2, 20),
    sample_tasks=["sample-topics"],
)

if __name__ == "__main__":
    experiment.main()
