"""TransformerLens, imported quietly. Import its classes from here."""

import importlib.util
import logging
import sys


def _import_bitsandbytes_without_hub_kernel() -> None:
    """TransformerLens imports bitsandbytes wherever it is installed.

    On some processors that import downloads and runs a kernel from the hub, or logs that it
    cannot. With the `kernels` package out of its sight, bitsandbytes uses its own code.
    """
    if "kernels" in sys.modules or importlib.util.find_spec("bitsandbytes") is None:
        return
    logger = logging.getLogger("bitsandbytes")
    level = logger.level
    logger.setLevel(logging.ERROR)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        logger.setLevel(level)


_import_bitsandbytes_without_hub_kernel()

from transformer_lens import HookedTransformer, HookedTransformerConfig  # noqa: E402
from transformer_lens.model_bridge import TransformerBridge  # noqa: E402
from transformer_lens.utilities import get_device_for_block_index  # noqa: E402

Model = HookedTransformer | TransformerBridge

__all__ = [
    "HookedTransformer",
    "HookedTransformerConfig",
    "Model",
    "TransformerBridge",
    "get_device_for_block_index",
]
