"""`show` and `score` against SmolLM2-135M's answers from plain transformers."""

import json
from functools import cache

import pytest

import mechtask as mt
from mechtask.cli.main import main
from mechtask.tasks.load import load_template
from tests.engine.cases import TEMP
from tests.reference import Cut, Reference, all_but

MODEL = "HuggingFaceTB/SmolLM2-135M"
TASKS = ["agnews", "sst2", "trec", "dbpedia", "rte", "cb"]


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture(scope="module")
def load_once():
    return cache(mt.load_model)


@pytest.fixture
def printed(shared, load_once, monkeypatch, capsys):
    monkeypatch.setattr("mechtask.cli.prompts.load_model", load_once)

    def printed(command, task, *options):
        files = [f"--{x}={shared / 'golden' / task / x}.jsonl" for x in ("demos", "queries")]
        main([command, "--model", MODEL, "--device", "cpu", "--task", task, *files, *options])
        return lines(capsys.readouterr().out)

    return printed


def golden(shared, task, name):
    return lines((shared / "golden" / task / f"{name}.jsonl").read_text())


@pytest.mark.parametrize("task", TASKS)
def test_show(task, shared, printed):
    for found, right in zip(
        printed("show", task, "--json"), golden(shared, task, "show"), strict=True
    ):
        assert {name: found[name] for name in right} == right


@pytest.mark.parametrize(
    ("task", "engine"),
    [
        *((task, "auto") for task in TASKS[:3]),
        *(pytest.param(task, "auto", marks=pytest.mark.slow) for task in TASKS[3:]),
        *(pytest.param(task, "hooks", marks=pytest.mark.slow) for task in ("sst2", "trec")),
    ],
)
def test_score(task, engine, shared, printed):
    answers = golden(shared, task, "score")
    keeps = dict.fromkeys(answer["keep"] for answer in answers)
    scored = printed("score", task, "--engine", engine, "--keep", *keeps)
    for found, right in zip(scored, answers, strict=True):
        assert found["logprobs"] == pytest.approx(right.pop("logprobs"), abs=1e-3)
        assert {name: found[name] for name in right} == right


@pytest.mark.slow
def test_the_tests_own_reference(shared):
    reference = Reference(MODEL)
    for task in TASKS:
        demos, queries = golden(shared, task, "demos"), golden(shared, task, "queries")
        for query, right in zip(queries, golden(shared, task, "show"), strict=True):
            written = reference.write(load_template(task), demos, query)
            assert (written.ids, written.roles) == (right["ids"], right["roles"])
    demos, queries = golden(shared, "sst2", "demos"), golden(shared, "sst2", "queries")
    written = reference.write(load_template("sst2"), demos, queries[0])
    right = next(line for line in golden(shared, "sst2", "score") if line["keep"] == "temp")
    wanted = pytest.approx(list(right["logprobs"].values()), abs=1e-3)
    assert reference.scores(written, [Cut(all_but(*TEMP))]) == wanted
