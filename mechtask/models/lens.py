"""TransformerLens, imported quietly. Import its classes from here."""

# ruff: noqa: E402
import importlib.util
import logging
import sys


def _import_bitsandbytes_without_hub_kernel() -> None:
    """TransformerLens imports bitsandbytes wherever it is installed.

    On some processors that import downloads and runs a kernel from the hub, or logs that it
    cannot. With the `kernels` package out of its sight, bitsandbytes uses its own code.
    """
    if importlib.util.find_spec("bitsandbytes") is None:
        return
    logger = logging.getLogger("bitsandbytes")
    level, kernels = logger.level, sys.modules.get("kernels")
    logger.setLevel(logging.ERROR)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels
        logger.setLevel(level)


_import_bitsandbytes_without_hub_kernel()

from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge import generalized_components as bridge_parts
from transformer_lens.model_bridge import sources as bridge_sources
from transformer_lens.utilities import get_device_for_block_index

Model = HookedTransformer | TransformerBridge
select_adapter = ArchitectureAdapterFactory.select_architecture_adapter

__all__ = [
    "HookedTransformer",
    "HookedTransformerConfig",
    "Model",
    "TransformerBridge",
    "bridge_parts",
    "bridge_sources",
    "get_device_for_block_index",
    "select_adapter",
]
