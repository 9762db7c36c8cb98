"""Run any ensemble through PyTorch alone, and take its tiles to a GPU and back.

While one thread's tile computes, the next is uploaded and queued behind it, so that a GPU never
waits for the host as long as tiles are ready.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from xchm.core.windows import Window, widen, window_shape
from xchm.engines.devices import exclusive, free_bytes, one_thread, true_float32
from xchm.errors import XchmError
from xchm.networks.base import Date, Network
from xchm.networks.inputs import Scaling, standardise
from xchm.networks.registry import receptive_radius

_BYTES_A_PIXEL = 6000  # One member's state and one date's temporaries, in the widest network.

_UNDER_WAY = 4  # Tiles on a device at once. Only one of them holds working memory.
_SMALLEST_SIDE = 32
_MOST_PIXELS = 2**22  # The kernels count within one image in 32 bits.


class TorchEngine:
    """Convolutions in float16 with a float32 state and head, or all in true float32."""

    def __init__(
        self, networks: Sequence[Network], scaling: Scaling, device: torch.device, half: bool
    ) -> None:
        self.networks = [network.requires_grad_(False).to(device) for network in networks]
        self.scaling, self.half = torch.tensor(scaling, device=device), half

    def bytes_needed(self, dates: int, height: int, width: int) -> int:
        return _BYTES_A_PIXEL * height * width

    def __call__(self, pixels: Tensor, days: Tensor, keep: Window) -> Tensor:
        return torch.cat([self._run(n, pixels, days)[:, :, *keep] for n in self.networks])

    def _run(self, network: Network, pixels: Tensor, days: Tensor) -> Tensor:
        def series() -> Iterator[Date]:
            for date, day in zip(pixels, days, strict=True):
                image, valid = standardise(date[None], self.scaling)
                yield image.contiguous(memory_format=torch.channels_last), valid, day[None]

        with torch.autocast(pixels.device.type, torch.float16, enabled=self.half):
            summary = network.summarise(series())
        return network.read_out(summary)


def summed_forward(network: Network, images: Tensor, valid: Tensor, days: Tensor) -> Tensor:
    """What calling the network gives, if its state is a sum over dates: all of them at once."""
    stacked = images.flatten(0, 1).contiguous(memory_format=torch.channels_last)
    (terms,) = network.step(stacked, days.flatten(), (images.new_zeros(()),))
    return network.read_out((terms.unflatten(0, valid.shape[:2]) * valid[:, :, None]).sum(1))


class DeviceEngine(Protocol):
    """An ensemble on tensors that are already on its device."""

    @property
    def networks(self) -> Sequence[Network]: ...

    def bytes_needed(self, dates: int, height: int, width: int) -> int: ...

    def __call__(self, pixels: Tensor, days: Tensor, keep: Window) -> Tensor: ...


class TileRunner:
    def __init__(self, engine: DeviceEngine, device: torch.device) -> None:
        self.engine, self.device = engine, device
        self._places = threading.Semaphore(_UNDER_WAY)
        self._uploads = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, pixels: np.ndarray, days: np.ndarray, keep: Window) -> np.ndarray:
        filled = [t for t, date in enumerate(pixels) if date[0, 0].any() or date[0].any()] or [0]
        radius = receptive_radius(self.engine.networks[0].architecture, len(filled))
        seen, inner = widen(keep, radius, pixels.shape[2:])
        height, width = window_shape(seen)
        needed = self.engine.bytes_needed(len(filled), height, width)
        needed += _UNDER_WAY * len(filled) * pixels[0, :, *seen].nbytes
        shape = window_shape(keep)
        smallest = max(shape) <= _SMALLEST_SIDE
        if smallest or (height * width <= _MOST_PIXELS and needed <= free_bytes(self.device)):
            try:
                return self._run([pixels[t, :, *seen] for t in filled], days[filled], inner)
            except torch.OutOfMemoryError as error:  # Other programs take memory too.
                if smallest:
                    raise XchmError(
                        f"{self.device} has no memory left for even {height} by {width} px. "
                        "End other programs that use it, or pass device='cpu'."
                    ) from error
        axis = int(shape[1] > shape[0])
        middle = (keep[axis].start + keep[axis].stop) // 2
        halves = slice(keep[axis].start, middle), slice(middle, keep[axis].stop)
        windows = [(keep[0], half) if axis else (half, keep[1]) for half in halves]
        return np.concatenate([self(pixels, days, window) for window in windows], 2 + axis)

    def _run(self, dates: Sequence[np.ndarray], days: np.ndarray, keep: Window) -> np.ndarray:
        days = days.astype(np.float32)
        if self._uploads is None:
            with one_thread(), true_float32():
                pixels, when = torch.from_numpy(np.stack(dates)), torch.from_numpy(days)
                return self.engine(pixels, when, keep).numpy()
        with self._places:
            # Everything below is queued, and only the last line waits.
            with torch.cuda.stream(self._uploads):
                when = upload(days, self.device)
                pixels = when.new_empty(len(dates), *dates[0].shape, dtype=torch.int16)
                for date, place in zip(dates, pixels, strict=True):
                    place.copy_(_pinned(date), non_blocking=True)
                uploaded = self._uploads.record_event()
            with exclusive(self.device):
                stream, done = torch.cuda.current_stream(), torch.cuda.Event(blocking=True)
                stream.wait_event(uploaded)
                pixels.record_stream(stream)
                when.record_stream(stream)
                outputs = self.engine(pixels, when, keep).contiguous().to("cpu", non_blocking=True)
                done.record(stream)
            done.synchronize()
        return outputs.numpy()


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the device."""
    if device.type == "cpu":
        return torch.from_numpy(values)
    return _pinned(values).to(device, non_blocking=True)


def _pinned(values: np.ndarray) -> Tensor:
    """PyTorch hands the memory out again as soon as its upload has ended."""
    staged = torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), pin_memory=True)
    staged.numpy()[...] = values  # PyTorch's own copy would start a team of threads.
    return staged
