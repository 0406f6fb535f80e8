"""A clock that waits for the GPU, and a name for the hardware."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[float, T]:
    _wait()
    start = time.perf_counter()
    result = work()
    _wait()
    return time.perf_counter() - start, result


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name, kernels = (
        torch.cpu.get_capabilities()["cpu_name"],
        torch.backends.cpu.get_cpu_capability(),
    )
    return f"{name} ({kernels}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
