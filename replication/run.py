"""Runs the replication, or resumes it."""

import argparse
import subprocess
import sys
from pathlib import Path

import mechtask as mt
from replication import plan
from replication.summarize import write_summaries

PARTS = [*plan.SCRIPTS, *plan.MAIN_RUNS]


def run_part(part: str, data: Path, out: Path, seeds: int | None = None) -> None:
    if part in plan.SCRIPTS:
        script, *options = plan.SCRIPTS[part].split()
        options += ["--tasks", "sst2", "--dtype", "float32", "--data", str(data), "--out", str(out)]
        subprocess.run([sys.executable, f"experiments/{script}.py", *options], check=True)
        return
    name, task_name, limits = plan.MAIN_RUNS[part]
    model, task = mt.load_model(name, dtype="float32"), mt.load_task(task_name, data)
    size: mt.RunOptions = {"precision": plan.PRECISION, "per_seed": plan.PER_SEED, "out": out}
    for conditions, limit in zip((plan.MASKS, plan.CUES), limits, strict=True):
        size["seeds"] = seeds or limit
        mt.evaluate(model, task, conditions, **size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds TASK/{train,test}.jsonl")
    parser.add_argument("--out", type=Path, default=Path("results/replication"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="parts to run")
    parser.add_argument("--seeds", type=int, help="replaces the limits of the main runs")
    options = parser.parse_args()
    for part in options.only:
        run_part(part, options.data, options.out / part, options.seeds)
        write_summaries(part, options.out / part, options.data)


if __name__ == "__main__":
    main()
