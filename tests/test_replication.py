"""The replication's page, against the CSV files that it is built from."""

import json
import shutil

import pandas as pd
import pytest

from replication import page, plan
from replication.figures import figures
from replication.run import run_part
from replication.summarize import write_summaries
from tests.tiny import tiny_folder

FRAMES = page.read_summaries()


def test_the_page_is_what_its_summaries_give():
    assert page.page(FRAMES) == page.PAGE.read_text("utf-8")


def test_the_summaries_have_the_planned_contrasts_and_no_others():
    planned = {pair for pairs in plan.CONTRASTS.values() for pair in pairs}
    for _, own in FRAMES["contrasts"].groupby(["model", "task", "metric"]):
        assert sorted(zip(own["a"], own["b"], strict=True)) == sorted(planned)


def test_a_figure_draws_the_accuracies_of_its_panel():
    axes = {each.get_title(): each for each in figures(FRAMES)["template"].axes}["SST2, 1.7B"]
    own = FRAMES["accuracy"].query(
        "model == 'SmolLM2-1.7B' and task == 'sst2' and metric == 'accuracy'"
    )
    rows = [label.get_text() for label in axes.figure.axes[0].get_yticklabels()]
    expected = 100 * own.set_index("condition")["estimate"][rows].to_numpy()
    assert axes.lines[0].get_xdata() == pytest.approx(expected)


def test_a_part_replaces_its_own_rows_and_leaves_the_others(tmp_path, monkeypatch):
    model = shutil.copytree(tiny_folder(), tmp_path / "SmolLM2-360M")
    monkeypatch.setitem(plan.MAIN_RUNS, "sst2-360M", (str(model), "sst2", (96, 96)))
    (tmp_path / "sst2").mkdir()
    for split in ("train", "test"):
        rows = [
            {"text": f"the {split} {i}", "label": ("Negative", "Positive")[i % 2]}
            for i in range(12)
        ]
        (tmp_path / "sst2" / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    folder, out = shutil.copytree(page.FOLDER, tmp_path / "page"), tmp_path / "out"

    with pytest.warns(UserWarning, match="short of"):
        run_part("sst2-360M", tmp_path, out, seeds=2)
    write_summaries("sst2-360M", out, tmp_path, folder)

    for name in ("accuracy", "contrasts", "skill"):
        before, after = FRAMES[name], pd.read_csv(folder / f"{name}.csv")
        unchanged = before.merge(after)
        assert after.shape == before.shape
        assert len(unchanged) == (before["model"] != "SmolLM2-360M").sum()
        assert "SmolLM2-360M" not in set(unchanged["model"])
    written = pd.read_csv(folder / "accuracy.csv").query("model == 'SmolLM2-360M'")
    assert set(written["seeds"]) == {2}
