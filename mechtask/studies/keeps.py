"""The paper's names for what stays visible, as `--keep` takes them."""

from functools import reduce
from operator import or_

from mechtask.errors import MechtaskError
from mechtask.hooks.intervention import Intervention, keep, knockout
from mechtask.prompts import selectors as s
from mechtask.studies.sweeps import DEMO_ROLES, role_selector

_GROUPS = {
    "normal": set(DEMO_ROLES),
    "nothing": set(),
    "temp": set(DEMO_ROLES) - {"stopword", "content"},
    "stop": {"stopword", "input_break", "output_break", "label"},
    "cont": {"content", "label"},
    "breaks": {"input_break", "output_break"},
}


def kept(names: str) -> s.Selector:
    """The selector for a name such as `temp`, `temp+stop` or `label+indicator`."""
    roles = _roles(names)
    if not roles:
        return s.DEMOS - s.DEMOS
    parts = [s.TEMPLATE] if roles >= _GROUPS["temp"] else []
    rest = roles - _GROUPS["temp"] if parts else roles
    return reduce(or_, parts + [role_selector(name) for name in DEMO_ROLES if name in rest])


def keeping(names: str) -> Intervention:
    """Hides all else of the demonstrations from the query."""
    roles = _roles(names)
    if roles == _GROUPS["normal"]:
        return Intervention()
    return keep(kept(names)) if roles else knockout(s.DEMOS)


def _roles(names: str) -> set[str]:
    if not isinstance(names, str):
        raise MechtaskError(f'Expected a name such as "temp+stop". For {names!r}, use mt.keep.')
    roles: set[str] = set()
    for name in (part.strip().lower() for part in names.split("+")):
        if name not in _GROUPS and name not in DEMO_ROLES:
            known = ", ".join([*_GROUPS, *DEMO_ROLES])
            raise MechtaskError(f"Cannot keep {name!r}. Join any of these with +: {known}.")
        roles |= _GROUPS.get(name, {name})
    return roles
