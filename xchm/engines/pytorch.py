"""Run any ensemble through PyTorch alone, and take its tiles to a GPU and back.

While one thread's tile computes, the next is uploaded and queued behind it. So a GPU never waits
for the host as long as tiles are ready.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from xchm.core.windows import Window, widen, window_shape
from xchm.engines.devices import exclusive, free_bytes, one_thread, true_float32
from xchm.errors import XchmError
from xchm.networks.base import Date, SequenceNetwork, receptive_radius
from xchm.networks.inputs import InputTile, Scalings, scalings_on, standardise

_BYTES_PER_PIXEL = 6000  # One member's state and one date's temporaries, in our widest network.
_UNDER_WAY = 4  # Tiles on a device at once. Only one of them holds working memory.
_SMALLEST_SIDE = 32
_MOST_PIXELS = 2**22  # The kernels count within one image in 32 bits.


class DeviceEngine(Protocol):
    """An ensemble that maps tiles which are already on its device."""

    @property
    def networks(self) -> Sequence[Any]: ...

    @property
    def scalings(self) -> Scalings: ...

    def bytes_needed(self, dates: int, height: int, width: int) -> int: ...

    def __call__(self, tile: InputTile, keep: Window) -> Tensor: ...


class TorchEngine:
    """Runs in true float32, or with ``half`` in float16. A state and its read-out keep float32."""

    def __init__(
        self, networks: Sequence[Any], scalings: Scalings, device: torch.device, half: bool
    ) -> None:
        self.networks = [network.requires_grad_(False).eval().to(device) for network in networks]
        self.scalings, self.device, self.half = scalings_on(device, scalings), device, half

    def bytes_needed(self, dates: int, height: int, width: int) -> int:
        return _BYTES_PER_PIXEL * height * width

    def __call__(self, tile: InputTile, keep: Window) -> Tensor:
        return torch.cat([self._run(network, tile)[:, :, *keep] for network in self.networks])

    def _run(self, network: Any, tile: InputTile) -> Tensor:
        with torch.autocast(self.device.type, torch.float16, enabled=self.half):
            if not _reads_date_by_date(network):
                images, valid = standardise(tile, self.scalings)
                return network(images[None], valid[None], tile.days[None]).float()
            summary = network.summarise(self._dates(tile))
        return network.read_out(summary)

    def _dates(self, tile: InputTile) -> Iterator[Date]:
        for date in range(len(tile.days)):
            one = tile.on_dates(slice(date, date + 1))
            image, valid = standardise(one, self.scalings)
            yield image.contiguous(memory_format=torch.channels_last), valid, one.days


def _reads_date_by_date(network: Any) -> bool:
    return type(network).forward is SequenceNetwork.forward


def summed_forward(network: SequenceNetwork, images: Tensor, valid: Tensor, days: Tensor) -> Tensor:
    """Run a network whose state is a sum over the dates on all of them at once."""
    stacked = images.flatten(0, 1).contiguous(memory_format=torch.channels_last)
    (terms,) = network.step(stacked, days.flatten(), (images.new_zeros(()),))
    return network.read_out((terms.unflatten(0, valid.shape[:2]) * valid[:, :, None]).sum(1))


class TileRunner:
    """Takes tiles to an engine's device and results back, in pieces that fit its memory."""

    def __init__(self, engine: DeviceEngine, device: torch.device) -> None:
        self.engine, self.device = engine, device
        self._places = threading.Semaphore(_UNDER_WAY)
        self._uploads = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, tile: InputTile, keep: Window) -> np.ndarray:
        network, dates = self.engine.networks[0], list(range(len(tile.days)))
        if _reads_date_by_date(network):  # A date without observations leaves its state alone.
            dates = tile.observed_dates(self.engine.scalings) or [0]
        seen, inner = widen(keep, receptive_radius(network, len(dates)), tile.shape)
        height, width = window_shape(seen)
        date_bytes = sum(array[0].nbytes for group in tile[seen].groups for array in group)
        needed = self.engine.bytes_needed(len(dates), height, width)
        needed += _UNDER_WAY * len(dates) * date_bytes
        shape = window_shape(keep)
        smallest = max(shape) <= _SMALLEST_SIDE
        if smallest or (height * width <= _MOST_PIXELS and needed <= free_bytes(self.device)):
            try:
                return self._run(tile[seen], dates, inner)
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
        return np.concatenate([self(tile, window) for window in windows], 2 + axis)

    def _run(self, tile: InputTile, dates: list[int], keep: Window) -> np.ndarray:
        if self._uploads is None:
            with one_thread(), true_float32():
                return self.engine(self._upload(tile, dates), keep).numpy()
        with self._places:
            # Everything below is queued, and only the last line waits.
            with torch.cuda.stream(self._uploads):
                tile = self._upload(tile, dates)
                uploaded = self._uploads.record_event()
            with exclusive(self.device):
                stream, done = torch.cuda.current_stream(), torch.cuda.Event(blocking=True)
                stream.wait_event(uploaded)
                for tensor in tile.days, *(array for group in tile.groups for array in group):
                    tensor.record_stream(stream)
                outputs = self.engine(tile, keep).contiguous().to("cpu", non_blocking=True)
                done.record(stream)
            done.synchronize()
        return outputs.numpy()

    def _upload(self, tile: InputTile, dates: list[int]) -> InputTile:
        def stack(array: np.ndarray) -> Tensor:
            images = [array[date] for date in dates] if len(array) > 1 else [array[0]]
            if self.device.type == "cpu":
                return torch.from_numpy(np.stack(images))
            kind = getattr(torch, array.dtype.name)
            stacked = torch.empty(len(images), *array.shape[1:], dtype=kind, device=self.device)
            for image, place in zip(images, stacked, strict=True):
                place.copy_(_pinned(image), non_blocking=True)
            return stacked

        days = upload(tile.days[dates].astype(np.float32), self.device)
        return InputTile(tile.apply(stack).groups, days)


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Send an array to the device, without waiting for it."""
    if device.type == "cpu":
        return torch.from_numpy(values)
    return _pinned(values).to(device, non_blocking=True)


def _pinned(values: np.ndarray) -> Tensor:
    """Copy into pinned memory, which PyTorch hands out again as soon as the upload has ended."""
    staged = torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), pin_memory=True)
    staged.numpy()[...] = values  # PyTorch's own copy would start a team of threads.
    return staged
