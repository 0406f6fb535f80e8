"""Times the ways of doing one job, in turns, and checks that their answers agree."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from statistics import mean
from typing import Any

import numpy as np
from torch import Tensor

import mechtask as mt
from benchmarks.job import Job, Logprobs
from benchmarks.limit import matrix_rate, needed_operations
from benchmarks.timing import timed
from benchmarks.ways import way_a, way_b, way_c
from mechtask.hooks.site import Site
from mechtask.models.kernels import fast_products

FEW = 4
"""How many queries the whole-prompt ways are timed on."""
SOME = 250
"""How many C with our kernels and the user's hook are timed on."""

_AGREEMENT = 1e-3


@dataclass(frozen=True)
class Race:
    rates: dict[str, float]
    """Examples a second, by way."""
    gap: float
    """The largest difference in a log-probability between ours and another way."""
    batch_size: int
    matrix_rate: float | None
    answers: Logprobs

    def ratio(self, way: str, other: str) -> float | None:
        return self.rates[way] / self.rates[other] if {way, other} <= self.rates.keys() else None


def race(job: Job, extras: Collection[str] = (), stock: Any = None) -> Race:
    """Ours runs before and after C, and its times are averaged, to even out drift.

    `extras` are among "B", "C+kernels", "user hook" and "limit". A needs `stock`.
    """
    prompts, count = job.prompts, len(job.prompts)
    batch_size = best_batch_size(job)
    by_length = np.argsort([len(prompt) for prompt in prompts])
    # Spread over the lengths, so that a few queries stand for all of them.
    few = by_length[np.linspace(0, count - 1, 2 * FEW + 1, dtype=int)[1::2]]
    everything, some = np.arange(count), [prompts[i] for i in few]
    shorter = replace(job, examples=min(count, SOME))
    assert len(shorter.prompts) == shorter.examples  # built now, and not on a way's clock
    ways: dict[str, tuple[Callable[[], Logprobs], np.ndarray]] = {
        "A": (partial(way_a, job, stock, some), few),
        "C": (partial(way_c, job, prompts, batch_size), everything),
        "B": (partial(way_b, job, some), few),
        "C+kernels": (partial(_with_our_kernels, shorter, batch_size), everything[:SOME]),
        "user hook": (partial(shorter.ours, _users_knockout(job)), everything[:SOME]),
    }
    chosen = {"C", *extras, *(["A"] if stock else [])}
    limits = [matrix_rate(job.reference)] if "limit" in extras else []
    first, answers = timed(job.ours)
    own_times, rates, gaps = [first], {}, []
    for name, (way, covered) in ways.items():
        if name in chosen:
            seconds, theirs = timed(way)
            rates[name] = len(covered) / seconds
            gaps.append(float(np.abs(theirs - answers[covered]).max()))
        if name == "C":
            own_times.append(timed(job.ours)[0])
            limits += [matrix_rate(job.reference)] if limits else []
    rates["ours"] = count / mean(own_times)
    if limits:
        rates["limit"] = count * max(limits) / needed_operations(job)
    if job.reference.dtype.itemsize >= 4 and max(gaps) > _AGREEMENT:
        raise AssertionError(f"{job.task.name}: the ways differ by {max(gaps):.1e} nats")
    return Race(rates, max(gaps), batch_size, max(limits, default=None), answers)


def best_batch_size(job: Job) -> int:
    """For C: the fastest of four sizes, on queries of middling length."""
    prompts = sorted(job.prompts, key=len)
    length = len(prompts[len(prompts) // 2]) - len(job.hidden)
    budgets = (256, 512, 1024, 2048) if job.reference.device.type == "cpu" else (2048, 8192, 32768)
    sizes = {min(max(budget // length, 1), len(prompts)) for budget in budgets}
    if len(sizes) == 1:
        return sizes.pop()
    start = (len(prompts) - max(sizes)) // 2
    tried = prompts[start : start + max(sizes)]
    return min(sizes, key=lambda size: timed(partial(way_c, job, tried, size))[0])


def _with_our_kernels(job: Job, batch_size: int) -> Logprobs:
    with fast_products(job.reference.device):
        return way_c(job, job.prompts, batch_size)


def _users_knockout(job: Job) -> Any:
    """The same knockout as a user would write it, with nothing declared about it."""
    hidden = mt.DEMOS - mt.kept(job.keep)

    def hide(pattern: Tensor, site: Site) -> Tensor:
        kept = pattern * ~(site.at(mt.QUERY) & site.keys(hidden))
        return kept / kept.sum(-1, keepdim=True)

    return mt.hook("pattern", hide)
