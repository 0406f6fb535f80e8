"""Find which tokens of a few-shot prompt carry the task."""

from importlib import import_module
from typing import Any

# Each name is imported on first use, so that `import mechtask` does not wait for torch.
_MODULES = {
    "errors": "MechtaskError",
    "tasks.load": "load_task",
    "prompts.selectors": (
        "CONTENT STOPWORD LABEL INDICATOR INPUT_CUE OUTPUT_CUE INPUT_BREAK OUTPUT_BREAK TEMPLATE "
        "DEMOS QUERY INSTRUCTION MARKUP FIRST LAST demo query"
    ),
    "prompts.custom_selectors": "words pattern positions where",
    "prompts.cues": "Cues",
    "hooks.intervention": "knockout keep hook",
    "hooks.edits": "zero mean resample patch add",
    "hooks.scaling": "scale",
    "models.load": "load_model",
    "engine.labels": "Metric",
    "results.store": "load_results",
    "run.condition": "Condition",
    "run.prompting": "build_prompt build_prompts",
    "run.evaluate": "evaluate",
    "run.workers": "workers",
    "studies.reading": "read read_attention",
    "studies.reading_pools": "collect",
    "studies.classifier": "compress",
    "studies.keeps": "kept keeping",
    "studies.comparison": "Comparison",
    "studies.layers": "layer_effects",
    "studies.heads": "head_effects estimate_heads check_heads",
    "studies.attention": "attention_by_role",
    "studies.flow": "flow_effects stopword_gathering saliency",
    "studies.tokens": "token_effects",
    "studies.discovery": "discover find_tokens",
    "studies.task_vectors": "task_vectors",
    "cli.experiment": "Experiment",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mechtask' has no attribute {name!r}")
    return getattr(import_module(f"mechtask.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
