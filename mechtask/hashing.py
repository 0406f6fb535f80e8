"""Names for content, so that an edited input is never taken for its former self."""

import dis
import inspect
import re
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType
from typing import Any

import xxhash


def digest(*parts: str | bytes | memoryview) -> str:
    """A 128-bit hash of the parts, in hexadecimal. Moving a boundary between parts changes it."""
    state = xxhash.xxh3_128()
    for part in parts:
        data = memoryview(part.encode() if isinstance(part, str) else part)
        state.update(data.nbytes.to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()


def function_name(function: Callable[..., Any]) -> str:
    named = getattr(function, "func", function)
    return getattr(named, "__name__", type(named).__name__)


def signed_name(function: Callable[..., Any]) -> str:
    """With a mark that follows its code and the plain values that it uses, but not its tensors.

    Enough to tell most edits in a description; too little to reuse results by.
    """
    inner = function
    uses: list[object] = []
    if isinstance(function, partial):
        inner, uses = function.func, [function.args, *sorted(function.keywords.items())]
    if inspect.isfunction(inner):
        uses += [inner.__code__, inner.__defaults__, *sorted((inner.__kwdefaults__ or {}).items())]
        uses += [cell.cell_contents for cell in inner.__closure__ or () if cell != CellType()]
        uses += map(inner.__globals__.get, _globals_read(inner.__code__))
    return f"{function_name(function)}#{digest(_plain(tuple(uses)))[:6]}"


def _globals_read(code: CodeType) -> Iterator[str]:
    """`inspect.getclosurevars` would take the `text` of `token.text` for one."""
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _globals_read(step.argval)


def _plain(value: object) -> str:
    """The same in every process. Lists count only as lists of words: a hook may be filling one."""
    if isinstance(value, CodeType):
        return _plain((value.co_code, value.co_consts, value.co_names))
    if isinstance(value, re.Pattern):
        return _plain((value.pattern, value.flags))
    if isinstance(value, list):
        return "\0".join(each for each in value if isinstance(each, str))
    if isinstance(value, tuple):
        return f"({', '.join(map(_plain, value))})"
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_plain, value)))
    return repr(value) if isinstance(value, str | bytes | int | float | range) else ""
