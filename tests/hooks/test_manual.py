import re
from pathlib import Path

import numpy as np

import mechtask as mt
from experiments import custom_hook
from tests.hooks.stock import assert_as_stock, places, tiny


def test_the_manuals_examples_run(monkeypatch):
    model = tiny()
    monkeypatch.setattr(mt, "load_model", lambda name: model)
    page = Path(__file__).parents[2] / "docs" / "hooks.md"
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), names)
    assert (names["results"].frame["entropy"] > 0).all()
    assert np.isfinite(names["by_layer"]).all()


def test_the_file_to_copy_does_what_it_says():
    def hooks_for(prompt):
        def negate(values, hook):
            values[:, places(prompt, "label")] *= -1

        return [(lambda name: name.endswith("hook_v"), negate)]

    [table] = custom_hook.tables(None)
    assert_as_stock(tiny(), table.rows["Labels negated"], hooks_for)
