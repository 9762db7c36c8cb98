"""What a map asks of a plot model. Its windows overlap by half, so they share their quarters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np


class PlotPredictor(Protocol):
    def digest(self, quarters: np.ndarray) -> np.ndarray:
        """From (quarter, band, y, x) to whatever can be worked out a quarter at a time."""

    def __call__(self, digests: Sequence[np.ndarray]) -> np.ndarray:
        """From the windows' four quarters, in reading order, to (window, target)."""


def quarters(tiles: np.ndarray) -> list[np.ndarray]:
    return [part for half in np.split(tiles, 2, -2) for part in np.split(half, 2, -1)]


def estimate(predictor: PlotPredictor, tiles: np.ndarray) -> np.ndarray:
    return predictor([predictor.digest(part) for part in quarters(tiles)])
