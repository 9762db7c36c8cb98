"""Tiles without labels, half a plot apart. They are read when needed, so their number is free."""

from threading import Lock

import numpy as np
from cachetools import LRUCache, cachedmethod

from xchm.errors import CubeError
from xchm.training.plots.folds import Split
from xchm.training.plots.placing import Places
from xchm.training.plots.study import Study

_LEAST_SEEN = 0.9
_KEPT_BYTES = 2**30
_TRIES = 4  # Places tried for each tile wanted: a flight seldom fills its rectangle.


class Unlabelled:
    def __init__(self, study: Study, most: int, generator: np.random.Generator) -> None:
        self.study, self._lock = study, Lock()
        self._kept: LRUCache[object, np.ndarray] = LRUCache(_KEPT_BYTES, lambda tile: tile.nbytes)
        step = study.side // 2
        counts = np.array(
            [lens.photo.grid.shape / lens.ratios // step - 1 for lens in study.lenses]
        )
        counts = counts.clip(min=0).astype(int)
        ends = counts.prod(1).cumsum()
        drawn = generator.choice(ends[-1], min(_TRIES * most, ends[-1]), replace=False)
        photos = np.searchsorted(ends, drawn, "right")
        cells = np.divmod(ends[photos] - 1 - drawn, counts[photos, 1])
        self._all, usable = Places(photos, (np.stack(cells, 1) + 1.0) * step), list[int]()
        for number in range(len(drawn)):
            if len(usable) < most and np.isfinite(self.read([number])).mean() >= _LEAST_SEEN:
                usable.append(number)
        self.numbers = np.array(usable, int)

    def read(self, numbers: np.ndarray | list[int]) -> np.ndarray:
        return np.stack([self._tile(int(number)) for number in numbers])

    @cachedmethod(lambda self: self._kept, lock=lambda self: self._lock)
    def _tile(self, number: int) -> np.ndarray:
        lens = self.study.lenses[self._all.photos[number]]
        return lens.tile(self._all.centres[number], self.study.side)

    def allowed(self, split: Split) -> np.ndarray:
        """Those that overlap no plot but the training ones, in orthophotos that have such plots.

        Where few tiles touch any plot, all of these go, so that every split has the same.
        """
        study, places = self.study, self._all[self.numbers]
        ours = np.isin(places.photos, study.places.photos[split.training])
        clear, clear_of_all = (
            ours & ~places.overlap(plots, study.lenses, study.side)
            for plots in (study.places[~split.training], study.places)
        )
        if not clear.any():
            raise CubeError(
                "No ground is left for unlabelled tiles beside the held-out plots. Pass the whole "
                "orthophoto, or method='forest'."
            )
        return self.numbers[clear_of_all if clear_of_all.sum() >= 0.9 * clear.sum() else clear]
