"""What the three methods for field plots have in common: how they learn, and how they predict."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from threading import Condition
from typing import Any, NamedTuple, Protocol

import numpy as np
from cachetools import cached
from threadpoolctl import threadpool_limits

from xchm.core.display import progress_bar
from xchm.core.parallel import thread_pool
from xchm.core.validation import check_range
from xchm.drone.plot_dataset import FOLDS, PlotDataset, PlotSplit

_SMALL_TILE = 96  # The side in pixels up to which a tile cannot keep several threads busy.
# Each is imported only when it is chosen, as the forest needs no PyTorch.
_LEARNERS = {
    "forest": "forest:ForestLearner",
    "autoencoder": "regressors:AutoencoderLearner",
    "pseudolabel": "pseudolabel:PseudolabelLearner",
}


@dataclass(frozen=True)
class PlotSettings:
    """The training keywords of `fit_plots`, which documents them."""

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
    """The result of one split.

    ``estimates`` cover all plots of the dataset. ``chosen`` holds the tuned hyperparameters.
    """

    weights: dict[str, np.ndarray]
    estimates: np.ndarray
    chosen: dict[str, Any]


# One method, set up for one dataset. It looks at no labels but those for training and validation.
type PlotLearner = Callable[[PlotSplit], Fitted]


class PlotPredictor(Protocol):
    """A fitted method. It works on quarters, which the overlapping windows of a map share."""

    def encode_quarters(self, quarters: np.ndarray) -> np.ndarray:
        """Compute from (quarter, band, y, x) all that needs only one quarter at a time."""

    def __call__(self, encoded: Sequence[np.ndarray]) -> np.ndarray:
        """Predict (window, target) from the encoded of the four quarters, in reading order."""


def make_learner(method: str, dataset: PlotDataset, settings: PlotSettings) -> PlotLearner:
    """Set up a method for a dataset. If a GPU fails, a network falls back to the CPU."""
    learner_class = resolve_name(f"xchm.drone.{_LEARNERS[method]}")
    if method == "forest":
        return learner_class(dataset, settings)

    from xchm.engines.devices import choose_device, with_fallback

    if (device := choose_device(settings.device)).type == "cpu":
        return learner_class(dataset, replace(settings, device="cpu"))

    @cached({}, condition=Condition())
    def learner_on(chosen: object) -> PlotLearner:
        return learner_class(dataset, replace(settings, device=str(chosen)))

    def learn(split: PlotSplit) -> Fitted:
        return with_fallback(device, lambda chosen: learner_on(chosen)(split), _has_estimates)

    with_fallback(device, learner_on, bool)  # Make it now, so that a fault shows before training.
    return learn


def _has_estimates(fitted: Fitted) -> bool:
    return bool(np.isfinite(fitted.estimates).all())


def learn_all(
    method: str, learn: PlotLearner, dataset: PlotDataset, splits: Sequence[PlotSplit]
) -> Iterator[Fitted]:
    """Fit each split. Networks on small tiles train side by side, with one core for each."""
    side_by_side = method != "forest" and dataset.side <= _SMALL_TILE

    def learn_on_one_thread(split: PlotSplit) -> Fitted:
        from xchm.engines.devices import one_thread

        with one_thread():
            return learn(split)

    # The matrices of t-SNE are too small to gain from several threads.
    with threadpool_limits(1, "blas"), thread_pool("plots", FOLDS, wait=False) as pool:
        fits = pool.map(learn_on_one_thread, splits) if side_by_side else map(learn, splits)
        yield from progress_bar(method, fits, total=len(splits), unit="fit")


def estimate(predictor: PlotPredictor, tiles: np.ndarray) -> np.ndarray:
    """Predict (tile, target) from whole tiles."""
    return predictor([predictor.encode_quarters(part) for part in quarters(tiles)])


def quarters(tiles: np.ndarray) -> list[np.ndarray]:
    """Split tiles into their four quarters, in reading order."""
    return [part for half in np.split(tiles, 2, -2) for part in np.split(half, 2, -1)]
