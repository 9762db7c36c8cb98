"""What the three methods have in common: how they learn, and how they predict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from threading import Condition
from typing import Any, NamedTuple, Protocol

import numpy as np
from cachetools import cached
from threadpoolctl import threadpool_limits

from xchm.core.display import progress_bar
from xchm.core.validation import check_choice, check_range
from xchm.drone.plot_dataset import FOLDS, PlotDataset, PlotSplit
from xchm.networks.registry import PLOT_METHODS

_SMALL = 96
_LEARNERS = {
    "forest": "forest:ForestLearner",
    "autoencoder": "regressors:AutoencoderLearner",
    "pseudolabel": "pseudolabel:PseudolabelLearner",
}


@dataclass(frozen=True)
class PlotSettings:
    """Keywords of `fit_plots`, which documents them."""

    seed: int = 0
    device: str | None = None
    max_steps: int | None = None
    unlabelled: int | None = None
    trials: int = 10
    pretrained: Any = None

    def __post_init__(self) -> None:
        check_range("seed", self.seed, 0, 2**32 - 1)
        for name in "max_steps", "unlabelled", "trials":
            if getattr(self, name) is not None:
                check_range(name, getattr(self, name), 1, 10**6)


class PlotLearner(Protocol):
    def __call__(self, split: PlotSplit) -> Fitted:
        """It must not look at the labels of any plot but the training and validation ones."""


class Fitted(NamedTuple):
    """``estimates`` are for all of the study's plots, and ``chosen`` is what tuning settled on."""

    weights: dict[str, np.ndarray]
    estimates: np.ndarray
    chosen: dict[str, Any]


class PlotPredictor(Protocol):
    def digest(self, quarters: np.ndarray) -> np.ndarray:
        """From (quarter, band, y, x) to whatever can be worked out a quarter at a time."""

    def __call__(self, digests: Sequence[np.ndarray]) -> np.ndarray:
        """From the windows' four quarters, in reading order, to (window, target)."""


def check_method(method: str) -> None:
    check_choice("method", method, PLOT_METHODS)


def make_learner(method: str, dataset: PlotDataset, settings: PlotSettings) -> PlotLearner:
    """Each method is imported when chosen: the forest needs no PyTorch."""
    kind = resolve_name(f"xchm.drone.{_LEARNERS[method]}")
    if method == "forest":
        return kind(dataset, settings)

    from xchm.engines.devices import choose_device, with_fallback

    if (device := choose_device(settings.device)).type == "cpu":
        return kind(dataset, replace(settings, device="cpu"))

    @cached({}, condition=Condition())
    def on(chosen: object) -> PlotLearner:
        return kind(dataset, replace(settings, device=str(chosen)))

    def learn(split: PlotSplit) -> Fitted:
        return with_fallback(device, lambda chosen: on(chosen)(split), _has_estimates)

    with_fallback(device, on, bool)  # A learner that can't be made is refused now.
    return learn


def _has_estimates(fitted: Fitted) -> bool:
    return bool(np.isfinite(fitted.estimates).all())


def learn_all(
    method: str, learn: PlotLearner, dataset: PlotDataset, splits: Sequence[PlotSplit]
) -> Iterator[Fitted]:
    """Small tiles don't fill a team of threads, so their splits take a core each."""
    from dask.system import CPU_COUNT

    side_by_side = method != "forest" and dataset.side <= _SMALL

    def fit(split: PlotSplit) -> Fitted:
        if not side_by_side:
            return learn(split)
        from xchm.engines.devices import one_thread

        with one_thread():
            return learn(split)

    pool = ThreadPoolExecutor(min(CPU_COUNT, FOLDS), "xchm-plots")
    limit = threadpool_limits(1, "blas")  # t-SNE's matrices are too small to share.
    try:
        fits = (pool.map if side_by_side else map)(fit, splits)
        yield from progress_bar(method, fits, total=len(splits), unit="fit")
    finally:
        limit.restore_original_limits()
        pool.shutdown(wait=False, cancel_futures=True)


def estimate(predictor: PlotPredictor, tiles: np.ndarray) -> np.ndarray:
    return predictor([predictor.digest(part) for part in quarters(tiles)])


def quarters(tiles: np.ndarray) -> list[np.ndarray]:
    return [part for half in np.split(tiles, 2, -2) for part in np.split(half, 2, -1)]
