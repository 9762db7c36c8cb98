"""What the three methods have in common."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import numpy as np

from xchm.networks.dimensions import PLOT_METHODS
from xchm.training.plots.folds import Split
from xchm.training.plots.study import Study
from xchm.training.recipe import check_choice, check_range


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
    return import_module(f"xchm.training.plots.{method}").Learner(study, settings)
