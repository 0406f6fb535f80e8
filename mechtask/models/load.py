"""`load_model`: from a name and options to a TransformerLens model."""

import os

import torch

from mechtask.errors import MechtaskError
from mechtask.models.checkpoint import Checkpoint
from mechtask.models.lens import Model
from mechtask.models.llama import load_llama
from mechtask.models.placement import block_devices, choose_device, choose_dtype
from mechtask.models.tokenizer import attach_tokenizer, load_tokenizer


def load_model(
    name: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
) -> Model:
    """Loads a checkpoint from the Hugging Face hub or a folder, with its weights unprocessed."""
    checkpoint = Checkpoint(os.path.expanduser(name), revision)  # noqa: PTH111 (hub names are no paths)
    first = choose_device(device)
    config = checkpoint.config()
    if config.model_type != "llama" or config.mlp_bias:
        raise MechtaskError(f"{checkpoint} is not a Llama without mlp_bias.")
    number_type = choose_dtype(dtype, first, config)
    devices = block_devices(first, 1, config.num_hidden_layers)
    tokenizer = load_tokenizer(checkpoint)
    with checkpoint.explained():
        model = load_llama(checkpoint, config, number_type, devices)
    attach_tokenizer(model, tokenizer)
    model.cfg.model_name = str(checkpoint)
    model.eval()
    return model
