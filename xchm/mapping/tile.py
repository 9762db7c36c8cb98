"""What a worker does with one tile."""

from __future__ import annotations

import ctypes
import platform
import threading
from collections import OrderedDict, defaultdict
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from xchm.core.windows import Window, widen
from xchm.imagery.readers import ReadWindow
from xchm.mapping.edits import with_checksum
from xchm.mapping.scheduling import assign_device, clocks, computing
from xchm.model.model import Model

if TYPE_CHECKING:
    from xchm.engines.select import Ensemble

LAYERS = {
    **dict.fromkeys(("estimate", "variance", "aleatoric", "epistemic"), "float32"),
    "n_obs": "uint16",
    "unfamiliar": "uint8",
}

_MODELS_KEPT = 2  # On each device.
_loaded: defaultdict[str, OrderedDict[tuple[str, bool], Ensemble]] = defaultdict(OrderedDict)
_loading = threading.Lock()


class Tile(NamedTuple):
    """``keep`` is the tile's place in ``window``, of which the networks see ``halo`` around it.

    ``corner`` is that of the window's grid.
    """

    period: int
    days: np.ndarray
    window: Window
    keep: Window
    halo: int
    corner: tuple[int, int]


def load_ensemble(model: Model, device: str, half: bool) -> Ensemble:
    """Built once a process, on the worker: it knows which devices it has."""
    from xchm.engines.devices import choose_device
    from xchm.engines.select import build_ensemble

    key = model.identity, half
    with _loading:
        loaded = _loaded[device]
        if key not in loaded:
            chosen = choose_device(device)
            loaded[key] = build_ensemble(model.networks(), model.spec.scaling, chosen, half)
        loaded.move_to_end(key)
        if len(loaded) > _MODELS_KEPT:
            loaded.popitem(last=False)
        return loaded[key]


def map_tile(
    read: ReadWindow, model: Model, tile: Tile, device: str | None, half: bool
) -> np.ndarray:
    """Read the tile and its halo, and give its `LAYERS`."""
    start = clocks()
    pixels = read(tile.period, tile.window)
    reading = clocks() - start
    n_obs = (pixels[:, 0, *tile.keep] > 0).sum(0)
    layers = np.full((len(LAYERS), *n_obs.shape), np.nan, np.float32)
    layers[-2], layers[-1] = n_obs, 0
    enough = n_obs >= model.spec.min_slots
    if enough.any():
        with assign_device(device) as chosen:
            ensemble = load_ensemble(model, chosen, half)
            with computing(reading):
                _release_memory()
                seen, keep = widen(tile.keep, tile.halo, pixels.shape[2:])
                outputs = ensemble(pixels[:, :, *seen], tile.days, keep)
        layers[-1] = model.spec.familiar.flags(pixels, tile.corner)[tile.keep] & enough
        mixture = model.spec.target.mixture(outputs)
        variance = model.spec.calibration(mixture.variance)
        epistemic = variance * mixture.epistemic / mixture.variance
        results = np.stack([mixture.mean, variance, variance - epistemic, epistemic])
        np.copyto(layers[:-2], results, where=enough)
        layers[1] = with_checksum(layers[0], layers[1])
    return layers


def _release_memory() -> None:
    """glibc keeps each thread's freed arrays, which made a long run's peak a fifth higher."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
