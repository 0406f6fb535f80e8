"""The cues of each demonstration and of the query: the task's own, swapped, or random strings."""

import random
import string
from collections.abc import Callable
from dataclasses import dataclass

from mechtask.errors import MechtaskError
from mechtask.tasks.task import Task

CueRow = tuple[str, ...]
"""A cue per input field, then the output cue."""

KINDS = (
    "swap",
    "random_fixed",
    "random_nonfixed",
    "random_same",
    "random_fixed_fresh_query",
    "random_nonfixed_seen_query",
)

# The paper's Tables 6 and 13, by number of input fields. "query" is its row t.
_PAPER: dict[int, dict[int | str, CueRow]] = {
    1: {
        "fixed": ("dsafjkldafdsajk", "reqwiorewsdafjl"),
        0: ("dsafjkldaasdfjkl", "xiadfjdsalgfweqrjl"),
        1: ("ewqroudajfsdafq", "yufoufgaddavfdnsl"),
        2: ("eqdashcxzlreqguio", "afdgvcxjlzxnvxzla"),
        3: ("cxzvadeqrczxdsa", "fgsgfskjvcdafds"),
        "query": ("vcxnkfgahvczxkl", "dafhglajfdvcaol"),
    },
    2: {
        "fixed": ("fdafdasjklfdadf", "zcxvnmxcjkfdas", "reqwiorewsdafjl"),
        0: ("fdafdasjklfdadf", "zcxvnmxcjkfdas", "xiadfjdsalgfweqrjl"),
        1: ("gfhdajkgfhdasfj", "cvxhlkdadsajfk", "yufoufgaddavfdnsl"),
        2: ("rrqetrizxcsdafq", "vncmxasdgfadsl", "afdgvcxjlzxnvxzla"),
        3: ("mvfvxadfawewqro", "lkajsdfopsadfp", "fgsgfskjvcdafds"),
        "query": ("sdsajfjdsaczvvv", "hkljfdiabasdfj", "dafhglajfdvcaol"),
    },
}
_PAPER_SAME = "fdafdasjklfdadf"
_LENGTH_MODEL = _PAPER[1]["fixed"][0]


@dataclass(frozen=True)
class Cues:
    """A way to replace a task's cues.

    Random strings are the paper's wherever it has one, unless `drawn`. Drawn strings are new for
    each seed, and all have as many tokens as the paper's first Random_fixed cue.
    """

    kind: str
    drawn: bool = False

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise MechtaskError(f"Unknown cues {self.kind!r}. There are: {', '.join(KINDS)}.")

    def __repr__(self) -> str:
        return f"Cues({self.kind!r}, drawn=True)" if self.drawn else repr(self.kind)

    def rows(
        self, task: Task, shots: int, seed: int, count_tokens: Callable[[str], int]
    ) -> list[CueRow]:
        """A row per demonstration, then the query's."""
        fields = len(task.fields)

        def row(name: int | str) -> CueRow:
            if not self.drawn and name in _PAPER.get(fields, {}):
                return _PAPER[fields][name]
            generator = random.Random(f"{seed} {name}")
            return tuple(_draw(generator, count_tokens) for _ in range(fields + 1))

        match self.kind:
            case "swap":
                return [(task.output_cue, *task.input_cues)] * (shots + 1)
            case "random_fixed":
                return [row("fixed")] * (shots + 1)
            case "random_same":
                cue = row("same")[0] if self.drawn else _PAPER_SAME
                return [(cue,) * (fields + 1)] * (shots + 1)
            case "random_fixed_fresh_query":
                return [row("fixed")] * shots + [row("query")]
        reuses = self.kind == "random_nonfixed_seen_query" and shots > 0
        return [*map(row, range(shots)), row(seed % shots if reuses else "query")]


def _draw(generator: random.Random, count_tokens: Callable[[str], int]) -> str:
    # A cue opens a line, and is counted there.
    wanted = count_tokens("\n" + _LENGTH_MODEL)
    while True:
        size = len(_LENGTH_MODEL) + generator.randint(-5, 5)
        cue = "".join(generator.choices(string.ascii_lowercase, k=size))
        if count_tokens("\n" + cue) == wanted:
            return cue
