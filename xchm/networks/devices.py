"""Which device a name means, and how threads share one."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from xchm.errors import XchmError
from xchm.sharing import shared

_locks: dict[torch.device, threading.Lock] = {}


def parse_device(device: str) -> torch.device:
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise XchmError(f"device={device!r} is unknown. Use 'cpu', 'cuda' or 'cuda:1'.")
    return parsed


def choose_device(device: str | None) -> torch.device:
    """The named device, else a GPU if this process has one."""
    chosen = parse_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if chosen.type == "cpu":
        return chosen
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise XchmError(
            f"device={device!r}, but PyTorch sees {torch.cuda.device_count()} GPUs. "
            "Pass device='cpu', or install a CUDA build of PyTorch."
        )
    return torch.device("cuda", chosen.index or 0)


def free_bytes(device: torch.device) -> int:
    """What a GPU can give this process, counting what PyTorch has taken for it already."""
    if device.type == "cpu":
        return sys.maxsize
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


@contextmanager
def exclusive(device: torch.device) -> Iterator[None]:
    """Dask drops resource annotations when it optimises, so a GPU is locked here."""
    if device.type == "cpu":
        yield
        return
    with _locks.setdefault(device, threading.Lock()), torch.cuda.device(device), _strict_cudnn():
        yield


@shared
def _strict_cudnn() -> AbstractContextManager[Any]:
    """By default cuDNN rounds float32 operands to ten bits, and sums gradients in any order."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
