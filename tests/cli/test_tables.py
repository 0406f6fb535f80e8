"""Which runs a stored table shows, and when it counts as the paper's."""

import json
from dataclasses import replace

import pytest

import mechtask as mt
from experiments import lexical_cues
from mechtask.results.report.evidence import Evidence
from mechtask.results.report.table_views import table_views
from tests.cli.test_experiments import data, run  # noqa: F401
from tests.engine.cases import pair
from tests.tiny import tiny_folder


@pytest.fixture
def conduct(data, tmp_path):  # noqa: F811
    return lambda script, *options, **tasks: run(script, data, tmp_path, *options, **tasks)


def views(out):
    return {view.name: view for view in table_views(Evidence(mt.load_results(out)))}


def columns(out):
    return {name: view.tasks for name, view in views(out).items()}


def test_tables_that_share_rows_show_only_their_own_tasks(conduct, tmp_path):
    conduct("lexical_cues")
    conduct("repetition", tasks=["rte"])
    assert columns(tmp_path) == {"Table 7": ["agnews"], "Table 8": ["rte"]}


def test_a_table_shows_though_another_has_all_its_rows(conduct, tmp_path):
    for keeps in ([], ["--keep", "cont", "temp", "stop", "temp+stop", "cont+stop"]):
        conduct("representation", "--examples", 1, *keeps, tasks=["sample-antonyms"])
    assert list(columns(tmp_path).values()) == [["sample-antonyms"]] * 2


def test_conditions_that_borrow_a_tables_names_stay_out_of_it(conduct, data, tmp_path):  # noqa: F811
    conduct("lexical_cues")
    own = {"Normal ICL": None, "Swap": mt.knockout(mt.LABEL)}
    for name in ("agnews", "rte"):
        mt.evaluate(pair()[0], mt.load_task(name, data=data), own, seeds=1, out=tmp_path)
    assert columns(tmp_path) == {
        "Table 7": ["agnews [earlier 1]"],
        "Conditions beside Normal ICL": ["agnews", "rte"],
    }


@pytest.mark.parametrize("options", ["--fields premise hypothesis", "--open-answers"])
def test_another_template_under_a_papers_name_is_not_its_table(conduct, options, tmp_path):
    conduct("lexical_cues", *options.split(), tasks=["rte"])
    assert columns(tmp_path) == {"Lexical cues (own template)": ["rte"]}


def test_a_file_named_like_a_papers_task_is_not_that_task(conduct, tmp_path):
    rows = [{"text": f"Oil {i}", "label": "ab"[i % 2]} for i in range(10)]
    (tmp_path / "sst2.jsonl").write_text("\n".join(map(json.dumps, rows)))
    conduct("lexical_cues", tasks=[tmp_path / "sst2.jsonl"])
    assert columns(tmp_path) == {"Lexical cues (own template)": ["sst2"]}


TABLE_7 = lexical_cues.tables(None)[0]


@pytest.mark.parametrize(
    ("changes", "number"),
    [
        ({"controls": {"mine": mt.knockout(mt.LABEL)}, "caption": "Mine."}, 7),
        ({"title": "Mine"}, None),
        ({"rows": {**TABLE_7.rows, "Swap": mt.knockout(mt.LABEL)}}, None),
    ],
)
def test_a_copied_script_is_the_papers_table_until_it_is_edited(changes, number, tmp_path):
    copy = mt.Experiment("", lambda options: [replace(TABLE_7, **changes)])
    options = f"--tasks sample-reviews --seeds 1 --examples 1 --out {tmp_path}"
    copy.main([*options.split(), "--model", str(tiny_folder())])
    assert [table.paper_table for table in mt.load_results(tmp_path).tables] == [number]


def test_a_table_says_so_where_seeds_have_different_examples(conduct, tmp_path):
    conduct("lexical_cues", "--seeds", 1, "--examples", 3, tasks=["sample-reviews"])
    assert views(tmp_path)["Table 7"].accuracy().caption.endswith("Seeds: 1. Examples: 3.")
    conduct("lexical_cues", "--seeds", 2, "--examples", 1, tasks=["sample-reviews"])
    view = views(tmp_path)["Table 7"]
    assert view.accuracy().caption.endswith("every example: a figure rests on 4 prompts.")
    assert {(row["seeds"], row["examples"], row["cells"]) for row in view.summary()} == {(2, 3, 4)}
