"""What runs in a worker. It keeps one model, and computes one unit at a time."""

import gc
import pickle
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from mechtask.engine.runner import Path
from mechtask.errors import MechtaskError
from mechtask.models.identity import model_key
from mechtask.models.lens import Model
from mechtask.models.load import load_model, plan_loading
from mechtask.run.cargo import RELEASE, pack, unpack
from mechtask.run.crew import Solo
from mechtask.run.units import Unit

Recipe = dict[str, Any]
"""The arguments of `load_model`."""


@dataclass(frozen=True)
class Order:
    """What all the units of one `evaluate` have in common."""

    recipe: Recipe
    model_key: str
    engine: str
    call: str


@dataclass
class _Held:
    recipe: Recipe
    model: Model
    key: str
    crew: tuple[str, Solo] | None = None


_held: _Held | None = None
_one_at_a_time = threading.Lock()  # a worker may have several threads, and a Runner bears one


def serve(release: str, request: bytes) -> Any:
    """Returns a MechtaskError, which Dask would log with a traceback if it were raised."""
    if release != RELEASE:
        return MechtaskError(
            f"A worker on {socket.gethostname()} has mechtask {RELEASE}, and this process has "
            f"{release}. Install the same everywhere, then restart the workers and this process."
        )
    function, arguments = pickle.loads(request)
    try:
        with _one_at_a_time:
            return function(*arguments)
    except MechtaskError as error:
        return MechtaskError(str(error))


def settled(recipe: Recipe) -> Recipe:
    """With the kind of device and the number type that this machine would choose."""
    plan = _loading(plan_loading, recipe)
    return recipe | {"device": plan.devices[0].type, "dtype": str(plan.dtype)}


def fresh_key(recipe: Recipe) -> str:
    return _load(recipe).key


def paths(order: Order, cargo: bytes) -> dict[str, Path]:
    model, crew = _ready(order)
    return crew.paths(*unpack(cargo, model))


def scores(order: Order, cargo: bytes) -> tuple[pd.DataFrame, bool]:
    """Also whether a user's function changed its own variables, which the driver will not see."""
    model, crew = _ready(order)
    unit: Unit = unpack(cargo, model)
    parts = [part for intervention in unit.interventions for part in intervention.parts]
    metrics = getattr(unit.readout, "metrics", {}).values()
    functions = [each.function for each in (*parts, *metrics) if hasattr(each, "function")]
    before = functions and pack(functions, model)
    frame = unit.run(crew.runner)
    return frame, before != (functions and pack(functions, model))


def _ready(order: Order) -> tuple[Model, Solo]:
    # Another key under the same name may be a checkpoint that was saved anew.
    if _held is None or (_held.recipe, _held.key) != (order.recipe, order.model_key):
        _load(order.recipe)
    assert _held is not None
    if _held.key != order.model_key:
        raise MechtaskError(
            f"The worker on {socket.gethostname()} loaded {order.recipe['name']}, and its weights "
            "or settings differ from this model's. Save an edited model as a checkpoint, load it "
            "with pool.load_model, and give all machines the same files; or run without workers."
        )
    if _held.crew is None or _held.crew[0] != order.call:
        _held.crew = order.call, Solo(_held.model, order.engine)
    return _held.model, _held.crew[1]


def _load(recipe: Recipe) -> _Held:
    global _held
    _held = None
    gc.collect()  # a model has reference cycles, and two may not fit
    model = _loading(load_model, recipe)
    _held = _Held(recipe, model, model_key(model))
    return _held


def _loading(step: Callable[..., Any], recipe: Recipe) -> Any:
    try:
        return step(**recipe)
    except MechtaskError as error:
        raise MechtaskError(f"On the worker on {socket.gethostname()}: {error}") from error
