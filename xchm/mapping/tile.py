"""What a worker does with one tile."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import numpy as np

from xchm.grid import Window
from xchm.model import Model

if TYPE_CHECKING:
    from xchm.networks.ensemble import Ensemble

LAYERS = ("estimate", "variance", "aleatoric", "epistemic", "n_obs")

_MODELS_KEPT = 2
_loaded: OrderedDict[tuple[str, str | None, bool], Ensemble] = OrderedDict()
_loading = threading.Lock()


def _ensemble(model: Model, device: str | None, half: bool) -> Ensemble:
    """Built once a process, on the worker: it knows which devices it has."""
    from xchm.networks.ensemble import build_ensemble, choose_device

    key = model.identity, device, half
    with _loading:
        if key not in _loaded:
            chosen = choose_device(device)
            _loaded[key] = build_ensemble(model.networks(), model.spec.scaling, chosen, half)
        _loaded.move_to_end(key)
        if len(_loaded) > _MODELS_KEPT:
            _loaded.popitem(last=False)
        return _loaded[key]


def predict_tile(
    pixels: np.ndarray,
    model: Model,
    *,
    cores: tuple[tuple[slice, ...], tuple[slice, ...]],
    device: str | None,
    half: bool,
    block_id: Any = None,
) -> np.ndarray:
    """From (slot, band, y, x) with its halo to `LAYERS`. ``cores`` says where the halos end."""
    keep: Window = cores[0][block_id[-2]], cores[1][block_id[-1]]
    n_obs = (pixels[:, 0, *keep] > 0).sum(0)
    layers = np.full((len(LAYERS), *n_obs.shape), np.nan, np.float32)
    layers[-1] = n_obs
    enough = n_obs >= model.spec.min_slots
    if enough.any():
        mixture = model.spec.target.mixture(_ensemble(model, device, half)(pixels, keep))
        variance = model.spec.calibration(mixture.variance)
        epistemic = variance * mixture.epistemic / mixture.variance
        results = np.stack([mixture.mean, variance, variance - epistemic, epistemic])
        np.copyto(layers[:-1], results, where=enough)
    return layers[None]
