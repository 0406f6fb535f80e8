"""Calls that a user may well try, and that need a message."""

import pytest

import mechtask as mt
from tests.engine.cases import TASK, pair

ALL = {"all": None}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: mt.layer_effects(model, TASK, cues="swap"), "takes no cues="),
        (lambda model: mt.estimate_heads(model, TASK, layers=1), "takes no layers="),
        (lambda model: mt.evaluate(model, TASK, ALL, shots=[1, 2]), "one whole number"),
        (lambda model: mt.evaluate(model, TASK, ALL, examples=[0, 1]), "one whole number"),
        (lambda model: mt.evaluate(model, TASK, ALL, metrics=[len]), "by name"),
        (lambda model: mt.evaluate(model, TASK, ALL, tables=[ALL]), "results.tables"),
        (lambda model: mt.evaluate(model, TASK, ALL, seeds=1).table("Table 2"), "results.tables"),
        (lambda model: mt.Condition(shots=[1, 2]), "one whole number"),
        (lambda model: mt.demo([0, 1]), "Join several"),
        (lambda model: mt.keeping(mt.TEMPLATE), "use mt.keep"),
        (lambda model: mt.Comparison("T", ALL, controls=ALL), "two rows headed 'all'"),
        (lambda model: mt.Comparison("T", {}), "by heading"),
        (lambda model: mt.Comparison("T", ALL, baseline="none"), "not a row"),
        (lambda model: mt.add(mt.LAST, pool(model), "resid_pre"), "takes a vector"),
        (lambda model: mt.knockout(mt.LABEL).hooks(prompt(model).tokens), "takes a prompt"),
    ],
)
def test_the_message_says_what_to_do(call, message):
    with pytest.raises(mt.MechtaskError, match=message):
        call(pair()[0])


def prompt(model):
    return mt.build_prompt(model, TASK, TASK.train[:2], TASK.test[0])


def pool(model):
    return mt.collect(model, prompt(model), mt.LABEL, "resid_pre")
