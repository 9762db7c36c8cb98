"""What a worker does with one tile: read it, run the ensemble, and calibrate the variance."""

import ctypes
import platform
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from cachetools import LRUCache

from xchm.core.windows import Window, widen
from xchm.imagery.readers import ReadWindow
from xchm.imagery.sensors import DateAxis
from xchm.mapping.attributes import with_checksum
from xchm.mapping.scheduling import assign_device
from xchm.model.model import Model
from xchm.model.spec import Target
from xchm.networks.inputs import InputTile
from xchm.networks.registry import NetworkFactory

if TYPE_CHECKING:
    from xchm.engines.select import Ensemble

# Each target has a layer for its estimate, and then these.
VARIANCES = "variance", "aleatoric", "epistemic"

# Each device keeps the last two ensembles.
_loaded: defaultdict[str, LRUCache] = defaultdict(lambda: LRUCache(2))
_loading = threading.Lock()


class Tile(NamedTuple):
    """One tile of one period.

    ``window`` is what is read, and ``corner`` is the row and column of that in its CRS. ``keep``
    is the tile's place in the window, and the networks see ``halo`` pixels around it.
    """

    period: int
    dates: DateAxis
    window: Window
    keep: Window
    halo: int
    corner: tuple[int, int]


class Predictor(NamedTuple):
    """A model, and how it is run. ``half`` allows 16-bit arithmetic."""

    model: Model
    factory: NetworkFactory
    half: bool

    def ensemble(self, device: str) -> Ensemble:
        """Build the engine once in each process. Only a worker knows which devices it has."""
        from xchm.engines.devices import choose_device
        from xchm.engines.select import build_ensemble

        key, scalings = (self.model.identity, self.half), self.model.spec.scalings
        with _loading:
            if key not in (loaded := _loaded[device]):
                networks = list(map(self.factory.from_weights, self.model.members()))
                loaded[key] = build_ensemble(networks, scalings, choose_device(device), self.half)
            return loaded[key]


def map_tile(
    predictor: Predictor, tile: Tile, device: str | None, read: ReadWindow, *covariates: np.ndarray
) -> list[np.ndarray]:
    """Give each target's estimate and `VARIANCES`, and then ``n_obs`` and ``unfamiliar``."""
    spec = predictor.model.spec
    optical = tile.dates.align_optical(read(tile.period, tile.window))
    arrays = [optical, *tile.dates.align_covariates(covariates)]
    inputs = InputTile.from_stored(arrays, tile.dates.days)
    n_obs = inputs[tile.keep].optical.valid.sum(0)
    if not (enough := n_obs >= spec.min_slots).any():
        missing = np.full(n_obs.shape, np.nan, np.float32)
        return [*[missing] * (1 + len(VARIANCES)) * len(spec.targets), n_obs, enough]

    seen, keep = widen(tile.keep, tile.halo, inputs.shape)
    with assign_device(device) as chosen:
        ensemble = predictor.ensemble(chosen)
        _release_memory()
        outputs = ensemble(inputs[seen], keep)

    layers: list[np.ndarray] = []
    for target, own in zip(spec.targets, np.split(outputs, len(spec.targets), 1), strict=True):
        layers += _calibrated_layers(target, own, enough)
    unfamiliar = spec.applicability.unfamiliar_pixels(optical, tile.corner)
    for covariate in inputs.groups[1:]:
        unfamiliar |= ~covariate.valid.any(0)
    return [*layers, n_obs, unfamiliar[tile.keep] & enough]


def _calibrated_layers(
    target: Target, outputs: np.ndarray, mapped: np.ndarray
) -> Sequence[np.ndarray]:
    mixture = target.mixture(outputs)
    variance = target.calibration(mixture.variance)
    epistemic = variance * mixture.epistemic / mixture.variance
    layers = np.array([mixture.mean, variance, variance - epistemic, epistemic], np.float32)
    estimate, variance, aleatoric, epistemic = np.where(mapped, layers, np.nan)
    return estimate, with_checksum(estimate, variance), aleatoric, epistemic


def _release_memory() -> None:
    """Make glibc give back each thread's freed arrays. They add a fifth to a long run's peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
