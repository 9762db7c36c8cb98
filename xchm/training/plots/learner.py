"""What the three methods have in common."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib import import_module
from threading import Condition
from typing import Any, NamedTuple, Protocol

import numpy as np
from cachetools import cached
from threadpoolctl import threadpool_limits

from xchm.bars import progress_bar
from xchm.networks.dimensions import PLOT_METHODS
from xchm.training.plots.folds import FOLDS, Split
from xchm.training.plots.study import Study
from xchm.training.recipe import check_choice, check_range

_SMALL = 96


@dataclass(frozen=True)
class Settings:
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


class Fitted(NamedTuple):
    """``estimates`` are for all of the study's plots, and ``chosen`` is what tuning settled on."""

    weights: dict[str, np.ndarray]
    estimates: np.ndarray
    chosen: dict[str, Any]


class Learner(Protocol):
    def __call__(self, split: Split) -> Fitted:
        """It must not look at the labels of any plot but the training and validation ones."""


def check_method(method: str) -> None:
    check_choice("method", method, PLOT_METHODS)


def make_learner(method: str, study: Study, settings: Settings) -> Learner:
    """Each method is imported when chosen: the forest needs no PyTorch."""
    kind = import_module(f"xchm.training.plots.{method}").Learner
    if method == "forest":
        return kind(study, settings)

    from xchm.networks.devices import choose_device, with_fallback

    if (device := choose_device(settings.device)).type == "cpu":
        return kind(study, replace(settings, device="cpu"))

    @cached({}, condition=Condition())
    def on(chosen: object) -> Learner:
        return kind(study, replace(settings, device=str(chosen)))

    def learn(split: Split) -> Fitted:
        return with_fallback(device, lambda chosen: on(chosen)(split), _has_estimates)

    with_fallback(device, on, bool)  # A learner that can't be made is refused now.
    return learn


def _has_estimates(fitted: Fitted) -> bool:
    return bool(np.isfinite(fitted.estimates).all())


def learn_all(
    method: str, learn: Learner, study: Study, splits: Sequence[Split]
) -> Iterator[Fitted]:
    """Small tiles don't fill a team of threads, so their splits take a core each."""
    from dask.system import CPU_COUNT

    side_by_side = method != "forest" and study.side <= _SMALL

    def fit(split: Split) -> Fitted:
        if not side_by_side:
            return learn(split)
        from xchm.networks.threads import one_thread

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
