"""What building prompts needs from a model."""

from functools import lru_cache

from transformers import PreTrainedTokenizerBase

from mechtask.errors import MechtaskError
from mechtask.models.identity import context_length
from mechtask.models.lens import Model
from mechtask.models.tokenizer import prompt_tokenizer
from mechtask.prompts.encoder import Encoder
from mechtask.prompts.prompt import ModelOutline


def outline_of(model: Model) -> ModelOutline:
    if not hasattr(model, "hook_dict"):
        raise MechtaskError(
            f"Expected a model from mt.load_model or TransformerLens, not {type(model).__name__}."
        )
    return ModelOutline(
        layers=model.cfg.n_layers,
        heads=model.cfg.n_heads,
        context=context_length(model),
        hook_names=tuple(model.hook_dict),
        device=str(next(model.parameters()).device),
        bos=prompt_tokenizer(model).bos_token or "",
    )


def encoder_of(model: Model) -> Encoder:
    tokenizer = prompt_tokenizer(model)
    return _encoder(tokenizer, tokenizer.backend_tokenizer.get_vocab_size(), str(tokenizer("a")))


@lru_cache(maxsize=4)
def _encoder(tokenizer: PreTrainedTokenizerBase, size: int, sample: str) -> Encoder:
    """An encoder copies its tokenizer. `size` and `sample` show added tokens and a changed BOS."""
    return Encoder(tokenizer)
