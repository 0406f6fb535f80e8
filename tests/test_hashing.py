import os
import re
import subprocess
import sys
from functools import partial

from mechtask.hashing import signed_name


def times(x, factor=1):
    return x * factor


def test_a_functions_mark_follows_its_code_and_its_plain_values():
    functions = [
        lambda x: x > 1,
        lambda x: x < 1,
        lambda x: x > 2,
        lambda x: x.real,
        lambda x: x.imag,
        *(lambda x, n=n: x > n for n in (1, 2)),
        *((lambda m: lambda x: x > m)(n) for n in (1, 2)),
        *(lambda x, words=words: x in words for words in (["a"], ["b"])),
        *(lambda x, regex=regex: regex.match(x) for regex in map(re.compile, "ab")),
        *(eval("lambda x: any(y > n for y in x)", {"n": n}) for n in (1, 2)),
        *(partial(times, factor=n) for n in (1, 2)),
    ]
    assert len(set(map(signed_name, functions))) == len(functions)


def test_a_global_counts_and_an_attribute_of_its_name_does_not():
    marks = []
    for text in ("a", "b"):
        functions = eval("lambda token: token.text, lambda token: text", {"text": text})
        marks += map(signed_name, functions)
    assert (marks[0] == marks[2], marks[1] == marks[3]) == (True, False)


def test_a_list_that_it_fills_leaves_the_mark_alone():
    seen = []

    def record(x):
        seen.append(x)

    before = signed_name(record)
    record(1)
    assert signed_name(record) == before


def test_the_mark_is_the_same_in_every_process():
    code = (
        "from mechtask.hashing import signed_name; thing = object();"
        "print(signed_name(lambda x: [y in {'a', 'b', 'c', 'd'} for y in (x, thing)]))"
    )
    marks = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "123"
    }
    assert len(marks) == 1
