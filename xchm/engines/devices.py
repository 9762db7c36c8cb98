"""Which device a name means, whether it works, and how threads share it."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch

from xchm.core.parallel import shared_setting
from xchm.errors import XchmError, warn

CPU = torch.device("cpu")
_locks: dict[torch.device, threading.Lock] = {}
_working: dict[torch.device, bool] = {}  # The GPUs that have been tried.
_trying = threading.RLock()

_lock = threading.Lock()
_users: list[int] = []
_original = 1


def parse_device(device: str) -> torch.device:
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise XchmError(f"device={device!r} is unknown. Use 'cpu', 'cuda' or 'cuda:1'.")
    return parsed


def choose_device(device: str | None) -> torch.device:
    """Give the named device, else a GPU if there is one. A GPU that fails gives way to the CPU."""
    named, count = parse_device(device or "cuda"), torch.cuda.device_count()
    if named.type == "cpu":
        return named
    if device and (named.index or 0) >= count:
        raise XchmError(
            f"device={device!r}, but PyTorch sees {count} GPUs. "
            "Pass device='cpu', or install a CUDA build of PyTorch."
        )
    gpus = (torch.device("cuda", i) for i in range(count) if named.index in (None, i))
    return next(filter(works, gpus), CPU)


def works(gpu: torch.device) -> bool:
    """Try the GPU once. PyTorch also counts cards for which it has no driver or no kernels."""
    with _trying:
        if gpu not in _working:
            try:
                _try_convolution(gpu)
            except Exception as error:
                _give_up(gpu, f"can't start ({_first_line(error)})")
            else:
                _working[gpu] = True
        return _working[gpu]


def has_failed(gpu: torch.device) -> bool:
    return not _working.get(gpu, True)


def _try_convolution(gpu: torch.device) -> None:
    with warnings.catch_warnings(action="ignore"):  # PyTorch explains an old card at length.
        ones = torch.ones(8, 8, 3, 3, dtype=torch.float32, device=gpu)
        if not abs((result := torch.conv2d(ones, ones).mean().item()) - 72) < 0.1:
            raise ArithmeticError(f"a test gives {result} for 72")


def _give_up(gpu: torch.device, problem: str) -> None:
    with _trying:
        if not has_failed(gpu):
            _working[gpu] = False
            warn(f"The GPU {gpu} {problem}, so xchm goes on with another GPU or the CPU.")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def with_fallback[T](
    device: torch.device, run: Callable[[torch.device], T], is_finite: Callable[[T], Any]
) -> T:
    """Run on the device. If a GPU fails or gives NaN, and the CPU does not, give the GPU up."""
    if device.type == "cpu" or has_failed(device):
        return run(CPU)
    try:
        if is_finite(result := run(device)):
            return result
        problem = "gives NaN"
    except RuntimeError as error:
        problem = f"failed ({_first_line(error)})"
    if is_finite(result := run(CPU)):  # Else the fault is the model's.
        _give_up(device, problem)
    return result


def free_bytes(device: torch.device) -> int:
    """Say what a GPU can give this process, counting what PyTorch has taken for it already."""
    if device.type == "cpu":
        return sys.maxsize
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


@contextmanager
def exclusive(device: torch.device) -> Iterator[None]:
    """Lock a GPU, in true float32. Dask can't: it drops resource annotations when it optimises."""
    if device.type == "cpu":
        with true_float32():
            yield
        return
    with _locks.setdefault(device, threading.Lock()), torch.cuda.device(device), _strict_cudnn():
        yield


@contextmanager
def _changed(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def _unrounded(*operations: Any) -> Iterator[None]:
    with ExitStack() as changes:
        for operation in operations:
            if operation.fp32_precision in ("tf32", "bf16"):
                # An operation that took PyTorch's general setting must go on taking it.
                backends: Any = torch.backends
                inherited = operation.fp32_precision == backends.fp32_precision
                original = "none" if inherited else operation.fp32_precision
                changes.callback(setattr, operation, "fp32_precision", original)
                operation.fp32_precision = "ieee"
        yield


@shared_setting
def true_float32() -> AbstractContextManager[Any]:
    """Keep the CPU from rounding, which a user may have allowed for other work."""
    mkldnn: Any = torch.backends.mkldnn
    return _unrounded(mkldnn.conv, mkldnn.matmul)


@shared_setting
@contextmanager
def _strict_cudnn() -> Iterator[None]:
    """Stop cuDNN from rounding float32 to ten bits, and from summing gradients in any order."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as changes:
        for name, value in ("enabled", True), ("benchmark", False), ("deterministic", True):
            changes.enter_context(_changed(cudnn, name, value))
        with suppress(RuntimeError):  # Once fp32_precision is set, the older flag can't be read.
            changes.enter_context(_changed(cudnn, "allow_tf32", False))
        changes.enter_context(_unrounded(cudnn.conv, torch.backends.cuda.matmul))
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit the calling thread, and leave the user's setting as it was.

    PyTorch's count is per thread, but new threads inherit the last one set, so only the first
    of several overlapping users sees the true original.
    """
    global _original
    me = threading.get_ident()
    with _lock:
        current = torch.get_num_threads()
        if not _users:
            _original = current
        _users.append(me)
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            _users.remove(me)
            torch.set_num_threads(1 if me in _users else _original)
