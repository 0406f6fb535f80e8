import pytest

import mechtask as mt
from mechtask.engine.labels import LabelReadout
from mechtask.engine.runner import Runner
from tests.tiny import tiny_folder


@pytest.mark.parametrize(
    ("family", "engine", "path"),
    [("llama", "auto", "fused"), ("llama", "hooks", "hooks"), ("gpt2", "auto", "hooks")],
)
def test_an_unaltered_model_is_not_sent_down_a_slower_path(family, engine, path):
    runner = Runner(mt.load_model(tiny_folder(family)), engine)
    assert runner.path(mt.knockout(mt.CONTENT), LabelReadout()) == path
