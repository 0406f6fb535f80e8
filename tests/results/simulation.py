"""How often the intervals hold the truth: `python -m tests.results.simulation` prints a table.

An answer is right where a level, a seed's effect, an example's effect and noise sum above zero.
The effects are normal, so the true accuracy is known exactly.
"""

import numpy as np
from scipy.special import ndtri

from mechtask.results.statistics import SHARE, SHARE_DIFFERENCE, crossed_mean

SMALL, LARGE, NONE = (0.1, 1, 0.5), (0.7, 1, 0.5), (0, 1, 0)
"""Standard deviations of the seed's effect, the example's effect and the noise."""

CASES = {
    "70%, small seed effect": ((0.7,), SMALL),
    "70%, large seed effect": ((0.7,), LARGE),
    "60%, the same in every seed": ((0.6,), NONE),
    "2%, small seed effect": ((0.02,), SMALL),
    "2%, large seed effect": ((0.02,), LARGE),
    "70% - 70%, small seed effect": ((0.7, 0.7), SMALL),
    "70% - 70%, large seed effect": ((0.7, 0.7), LARGE),
    "80% - 50%, small seed effect": ((0.8, 0.5), SMALL),
    "80% - 50%, large seed effect": ((0.8, 0.5), LARGE),
    "3% - 1%, small seed effect": ((0.03, 0.01), SMALL),
    "3% - 1%, large seed effect": ((0.03, 0.01), LARGE),
}


def coverage(case, seeds, examples, trials, seed=0):
    """The share of intervals that hold the truth, and their mean width."""
    accuracies, deviations = CASES[case]
    rng = np.random.default_rng(seed)
    shapes = [(seeds, 1, trials), (1, examples, trials), (seeds, examples, trials)]

    def effects():
        return sum(d * rng.standard_normal(s, "f") for d, s in zip(deviations, shapes, strict=True))

    common = effects()  # two conditions share 70% of each effect's variance
    right = [
        0.7**0.5 * common + 0.3**0.5 * effects() > -ndtri(accuracy) * np.linalg.norm(deviations)
        for accuracy in accuracies
    ]
    if len(right) == 1:
        found, truth = crossed_mean(right[0], SHARE), accuracies[0]
    else:
        found = crossed_mean(1.0 * right[0] - right[1], SHARE_DIFFERENCE)
        truth = accuracies[0] - accuracies[1]
    return np.mean((found.low <= truth) & (truth <= found.high)), np.mean(found.high - found.low)


if __name__ == "__main__":
    sizes = [(seeds, examples) for examples in (56, 500) for seeds in (3, 5, 15)]
    print("| true value |", " | ".join(f"{s} x {e}" for s, e in sizes), "|")
    print("| --- " * (len(sizes) + 1) + "|")
    for case in CASES:
        found = [
            np.mean([coverage(case, *size, trials=200, seed=seed) for seed in range(10)], axis=0)
            for size in sizes
        ]
        cells = (f"{100 * covered:.1f} ({100 * width:.0f})" for covered, width in found)
        print(f"| {case} |", " | ".join(cells), "|", flush=True)
