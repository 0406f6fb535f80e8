"""What a model is called, how much it can read, and a key for the numbers that it gives."""

from collections.abc import Iterator

import torch

from mechtask.hashing import digest
from mechtask.models.lens import Model

# Settings that say where a model came from or where it runs.
_INCIDENTAL = {"model_name", "tokenizer_name", "device", "n_devices", "_name_or_path"}
# TransformerLens lengthens these tables when it meets a long prompt.
_GROWING = ("rotary_sin", "rotary_cos")


def model_name(model: Model) -> str:
    return str(model.cfg.model_name)


def context_length(model: Model) -> int:
    return int(model.cfg.n_ctx)


def model_key(model: Model) -> str:
    """A hash of the weights as they are now, their type, and the model's settings."""
    settings = sorted((k, repr(v)) for k, v in vars(model.cfg).items() if k not in _INCIDENTAL)
    return digest(repr(settings), *_module_digests(model))


def _module_digests(root: torch.nn.Module) -> Iterator[str]:
    for path, module in root.named_modules():
        # Layers keep their own copies of some settings, such as `eps` and `attn_scale`.
        for name, value in vars(module).items():
            if isinstance(value, float) and not name.startswith("_"):
                yield f"{path}.{name}={value}"
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                rows = tensor[: module.ROTARY_INITIAL_CACHE_SIZE] if name in _GROWING else tensor
                yield f"{path}.{name}={_tensor_digest(rows)}"


def _tensor_digest(tensor: torch.Tensor) -> str:
    """Reads the bytes in the order in which they are stored, so that a view is not copied."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    stored = tensor.detach().permute(order).cpu().contiguous().view(-1).view(torch.uint8)
    return digest(f"{tensor.dtype} {tuple(tensor.shape)} {order}", stored.numpy().data)
