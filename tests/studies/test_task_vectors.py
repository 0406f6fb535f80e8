from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

import mechtask as mt
from experiments.task_vectors import experiment
from mechtask.backends.hooked import HookedBackend
from mechtask.studies.analysis import Analysis
from mechtask.studies.task_vectors.sources import _summed_output
from mechtask.studies.task_vectors.study import HENDEL, NORMAL, TODD, ZERO_SHOT, _training
from mechtask.studies.task_vectors.trials import try_each
from tests.engine.cases import forbid_computing
from tests.interventions.stock import ROWS, activation, places, tiny
from tests.loading import helpers
from tests.loading.helpers import TASK
from tests.tiny import tiny_folder
from tests.workloads import FAMILIES, load

SEEDS = [1, 0]
SMALL = {"seeds": SEEDS, "examples": 2, "shots": 2, "train_examples": 2, "top_heads": 3}
SMALL |= {"head_examples": 1}
TEXTS = "team won,oil fell,fans sang,bank cut,bad film,new theory,the river,an hour,a city,a game"
TRAIN = [{"text": text, "label": TASK.labels[i % 3]} for i, text in enumerate(TEXTS.split(","))]
CLOSED = replace(TASK, train=TRAIN, test=ROWS["queries"])
SLOW_CASES = [("llama", replace(CLOSED, labels=())), ("gpt2", CLOSED)]


@torch.no_grad()
def gold_logprob(model, prompt, name=None, change=None):
    """Stock TransformerLens, with `change(values)` at the prompt's last token."""

    def at_last(values, hook):
        values[0, len(prompt) - 1] = change(values[0, len(prompt) - 1].clone())

    answer = prompt.answers[prompt.labels.index(prompt.gold)]
    tokens = torch.tensor([[*prompt.ids.tolist(), *answer]])
    logits = model.run_with_hooks(tokens, fwd_hooks=[(name, at_last)] if name else [])
    return logits[0, len(prompt) - 1 :].log_softmax(-1)[range(len(answer)), answer].sum().item()


def slow_heads(model, clean, shuffled):
    names = [f"blocks.{layer}.attn.hook_z" for layer in range(3)]
    z = [torch.stack([activation(model, p, name)[-1] for p in clean]).mean(0) for name in names]
    effects = {}
    for layer, head in product(range(3), range(4)):

        def patched(values, layer=layer, head=head):
            values[head] = z[layer][head]
            return values

        after = [gold_logprob(model, p, names[layer], patched) for p in shuffled]
        effects[layer, head] = np.exp(after).mean()
    top = sorted(effects, key=effects.get)[-3:]
    vector = sum(z[layer][head] @ model.blocks[layer].attn.W_O[head] for layer, head in top)
    before = np.exp([gold_logprob(model, prompt) for prompt in shuffled]).mean()
    return np.array(list(effects.values())) - before, vector


@pytest.mark.parametrize(
    ("family", "task"),
    [("llama", CLOSED), *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES)],
)
def test_every_figure_equals_the_slow_way(family, task):
    model = tiny(family)
    accuracy, tested, curves, heads = (
        f.frame for f in mt.task_vectors(model, task, "label", **SMALL)
    )

    def prompts(**options):
        return mt.build_prompts(model, task, seeds=SEEDS, **{"shots": 2} | options)

    dummy, training = (
        p.draws.pool
        for p in _training(
            Analysis.of(model, task, None, {"seeds": SEEDS, "examples": 2, "shots": 2}), 2
        )
    )
    effects, vector = slow_heads(
        model, prompts(queries=training), prompts(queries=training[:1], labels="shuffled")
    )
    np.testing.assert_allclose(heads["estimate"], effects, atol=1e-3 * np.abs(effects).max())
    sources = {prompt.seed: prompt for prompt in prompts(queries=dummy)}

    def mean_logprob(method, layer, zero_shot):
        name = f"blocks.{layer}.hook_resid_post"

        def change(prompt):
            source = sources[prompt.seed]
            if method == TODD:
                return lambda values: values + vector
            taken = [-1] if method == HENDEL else places(source, "label")
            residual = activation(model, source, name)[taken].mean(0)
            return lambda values: residual

        return np.mean([gold_logprob(model, p, name, change(p)) for p in zero_shot])

    picking, judging = prompts(queries=training, shots=0), prompts(examples=2, shots=0)
    before = np.mean([gold_logprob(model, prompt) for prompt in picking])
    found = tested.set_index("method")
    for method in (HENDEL, TODD, "mean of label"):
        curve = np.array([mean_logprob(method, layer, picking) for layer in range(3)]) - before
        np.testing.assert_allclose(curves["estimate"][curves["method"] == method], curve, atol=2e-4)
        assert found["layer"][method] == curve.argmax()
        expected = mean_logprob(method, curve.argmax(), judging)
        assert found["estimate"][method] == pytest.approx(expected, abs=2e-4)
    for method, plain in ((ZERO_SHOT, judging), (NORMAL, prompts(examples=2))):
        expected = np.mean([gold_logprob(model, prompt) for prompt in plain])
        assert found["estimate"][method] == pytest.approx(expected, abs=2e-4)
    assert set(accuracy["measure"]) == {"accuracy", *["choice accuracy"] * bool(task.labels)}


def test_nothing_is_picked_on_test_rows_demonstrations_or_the_dummy():
    task = replace(CLOSED, test=TRAIN[:3])
    analysis = Analysis.of(tiny(), task, None, {"seeds": SEEDS, "shots": 2})
    dummy, training = (each.draws.pool for each in _training(analysis, 10))
    used = [
        *task.test,
        *(row for seed in SEEDS for row in analysis.draws.demos(seed, analysis.base)),
    ]
    assert sorted(row["text"] for row in dummy + training) == sorted(
        row["text"] for row in TRAIN if row not in used
    )


@pytest.mark.parametrize("base", [None, ("hook_embed", lambda values, hook: values / 2)])
def test_trials_equal_conditions_and_an_empty_one_changes_nothing(base):
    trials = [mt.add(mt.LAST, torch.zeros(32), "resid_post", 0), mt.zero(mt.LAST, "z", 1, 2)]
    analysis = Analysis.of(tiny(), TASK, base, ROWS)
    _, before, after = try_each(analysis, trials)
    np.testing.assert_allclose(after[..., :1], before, atol=1e-4)
    alone = analysis.measure({None: trials[1]}).values("logprob")
    np.testing.assert_allclose(after[..., 1], alone, atol=1e-4)
    assert np.abs(after[..., 1:] - before).max() > 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_trials_on_the_fused_step_equal_conditions_with_hooks(family, monkeypatch):
    model, base = load(family, "cpu"), mt.knockout(mt.CONTENT, layers=1)
    push = torch.linspace(-1, 1, model.cfg.d_model)
    trials = [mt.add(mt.LAST, push, "resid_post", layer) for layer in (0, 2)]
    trials += [mt.zero(mt.LAST, "z", layer, 1) for layer in (0, 2)] + [mt.Intervention()]
    analysis = Analysis.of(model, CLOSED, base, {"seeds": 1, "examples": 3, "shots": 2})
    slow = analysis.changed(engine="hooks").measure(dict(enumerate(trials)))
    expected = np.stack([slow.values("logprob", i) for i in range(len(trials))], axis=1)
    assert np.abs(expected[:, :-1] - expected[:, -1:]).max(0).min() > 1e-3

    monkeypatch.delattr(HookedBackend, "score")
    monkeypatch.setattr("mechtask.studies.task_vectors.trials._MOST_TOKENS", 8)
    assert try_each(analysis, trials)[2] == pytest.approx(expected, abs=1e-4)


def test_flipped_labels_change_the_vectors_and_not_the_zero_shot_prompt():
    gold, flipped = (
        mt.task_vectors(tiny(), CLOSED, "label", base=base, **SMALL)[1].frame.set_index("method")
        for base in (None, mt.Condition(labels="flipped"))
    )
    same = np.isclose(gold["estimate"], flipped["estimate"], atol=1e-5)
    assert gold.index[same].tolist() == [ZERO_SHOT]


def test_a_prompt_of_one_token_is_refused():
    rows = [{"text": text, "label": TASK.labels[i % 3]} for i, text in enumerate("abcdefghijkl")]
    task = mt.load_task(rows[:9], test=rows[9:], template="{text} {label}\n", instruction="")
    with pytest.raises(mt.MechtaskError, match="ends in an attention sink"):
        mt.task_vectors(tiny(), task, "label", **SMALL)


def test_a_second_run_computes_nothing(tmp_path, monkeypatch):
    first = mt.task_vectors(tiny(), CLOSED, "label", **SMALL, out=tmp_path)
    forbid_computing(monkeypatch)
    second = mt.task_vectors(tiny(), CLOSED, "label", **SMALL, out=tmp_path)
    stored = mt.load_results(tmp_path).findings
    for made, *others in zip(first, second, stored, strict=True):
        for other in others:
            assert (other.name, other.task) == (made.name, "news")
            pd.testing.assert_frame_equal(other.frame, made.frame, check_exact=True)


def test_more_seeds_set_nothing_apart(tmp_path):
    for seeds in ([1], [1, 0, 2]):
        mt.task_vectors(tiny(), CLOSED, "label", **SMALL | {"seeds": seeds}, out=tmp_path)
    assert not [run.task for run in mt.load_results(tmp_path).runs if "earlier" in run.task]


def test_a_role_without_tokens_is_left_out_aloud():
    roles = {"zebra": mt.words("zebra"), "label": mt.LABEL}
    with pytest.warns(UserWarning, match="mean of zebra"):
        findings = mt.task_vectors(tiny(), CLOSED, roles, **SMALL | {"top_heads": 0, "layers": 1})
    assert findings[1].frame["method"].tolist() == [ZERO_SHOT, NORMAL, HENDEL, "mean of label"]
    assert findings[-1].frame["layer"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 0}, "at least 1 shot"),
        ({"shots": 1}, "cannot be shuffled"),
        ({"base": mt.Condition(labels="shuffled")}, "clean prompts' labels"),
        ({"demos": [TRAIN[0], TRAIN[3]]}, "clean prompts' labels"),
        ({"top_heads": 13}, "12 heads"),
        ({"layers": 3}, "no layer 3"),
        ({"shots": 9, "seeds": 1}, "no training row left"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(mt.MechtaskError, match=message):
        mt.task_vectors(tiny(), CLOSED, **SMALL | options)


@pytest.mark.slow
def test_the_script_draws_its_findings(tmp_path):
    size = ["--examples", "2", "--train-examples", "2", "--top-heads", "2"]
    experiment.main(["--model", str(tiny_folder()), "--out", str(tmp_path), *size])
    page = (tmp_path / "report.html").read_text("utf-8")
    findings = mt.load_results(tmp_path).findings
    assert len(findings) == 4
    assert all(finding.title.partition("'")[0] in page for finding in findings)


@torch.no_grad()
def test_heads_write_their_share_of_a_layer_whose_output_is_normalised():
    z, heads = torch.randn(3, 4, 8, generator=torch.Generator().manual_seed(0)), [(0, 1), (2, 3)]
    expected = 0
    for layer, head in heads:
        block = helpers.plain(tiny_folder("gemma2")).model.layers[layer]
        whole = block.self_attn.o_proj(z[layer].flatten())
        own = block.self_attn.o_proj((z[layer] * torch.eye(4)[head, :, None]).flatten())
        expected += own / whole.square().mean().sqrt() * (1 + block.post_attention_layernorm.weight)
    analysis = Analysis.of(tiny("gemma2"), CLOSED, None, {"seeds": 1, "examples": 1, "shots": 1})
    np.testing.assert_allclose(_summed_output(analysis, z.numpy(), heads), expected, atol=1e-3)
