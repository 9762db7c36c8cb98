"""The plots with their imagery, their folds, and tiles without labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cachedmethod

from xchm.core.validation import check_range
from xchm.drone.field_plots import PlotPositions, Targets, place, plot_size, read_plots
from xchm.drone.orthophoto import (
    DIM,
    ResampledOrthophoto,
    best_set,
    check_brightness,
    check_plot_size,
    open_orthophoto,
)
from xchm.errors import CubeError, LabelError
from xchm.model.spec import SIDES, SIZES

FEWEST_PLOTS = 15
_MOST_BYTES = 4e9

FOLDS = 5
_SHARED = 0.9  # Plots nearer than this share of a side have ground in common.

_LEAST_SEEN = 0.9
_KEPT_BYTES = 2**30
_TRIES = 4  # Places tried for each tile wanted: a flight seldom fills its rectangle.


@dataclass(frozen=True, eq=False)
class PlotDataset:
    """``labels`` are (plot, target), with NaN for gaps. ``sites`` are names."""

    orthophotos: Sequence[ResampledOrthophoto]
    size: float
    places: PlotPositions
    tiles: np.ndarray
    labels: np.ndarray
    units: dict[str, str | None]
    sites: np.ndarray

    @property
    def side(self) -> int:
        return self.tiles.shape[-1]

    @property
    def bands(self) -> tuple[str, ...]:
        return tuple(self.orthophotos[0].bands)

    @property
    def floors(self) -> np.ndarray:
        return np.where(np.nanmin(self.labels, 0) >= 0, 0, -np.inf)

    @property
    def simulated(self) -> bool:
        return any(resampled.photo.simulated for resampled in self.orthophotos)

    def check_labels(self, chosen: np.ndarray) -> None:
        for name, values in zip(self.units, self.labels[chosen].T, strict=True):
            known = values[np.isfinite(values)]
            if len(known) < FEWEST_PLOTS or not np.ptp(known):
                raise LabelError(
                    f"{name} has {len(known)} plots to learn from, with {len(set(known))} "
                    f"different values. It needs {FEWEST_PLOTS} plots whose values vary."
                )


def open_plot_dataset(
    orthophotos: Any,
    plots: Any,
    targets: Targets,
    size: float | None,
    *,
    bands: Sequence[str] | None = None,
    units: Mapping[str, str] | None = None,
    crs: Any = None,
    layer: str | None = None,
    site_column: str | None = None,
    skip_outside: bool = False,
) -> PlotDataset:
    listed = orthophotos if isinstance(orthophotos, list | tuple) else [orthophotos]
    if not (photos := [open_orthophoto(source, bands) for source in listed]):
        raise CubeError("The list of orthophotos is empty. Check the pattern that made it.")
    used = best_set([photo.names for photo in photos], [photo.name for photo in photos])
    table = read_plots(plots, targets, units=units, crs=crs, layer=layer, site_column=site_column)
    size = check_range("size", plot_size(table, photos[0]) if size is None else size, *SIZES)

    pixel = max(photo.metres.mean() for photo in photos)
    side = 2 * round(size / pixel / np.ceil(size / pixel / SIDES[1]) / 2)
    if side < SIDES[0]:
        raise CubeError(
            f"A plot of {size:g} m is {size / pixel:.1f} px wide in this imagery, and needs "
            f"{SIDES[0]}. Pass the plots' side in metres, as size={SIDES[0] * pixel:.2g} or more."
        )
    if 4 * len(table.names) * len(used) * side**2 > _MOST_BYTES:
        raise LabelError(f"{len(table.names):,} plots of {side} px take over 4 GB. Select fewer.")
    brightness = photos[0].brightness
    for photo in photos:
        check_brightness(photo, brightness, photos[0].name)
        check_plot_size(photo, size)
    white = 1.0 if brightness >= DIM else 1.25 * brightness
    orthophotos = [ResampledOrthophoto(photo, used, size / side, white) for photo in photos]

    kept, places, tiles = place(table, orthophotos, side, skip_outside)
    sites = (places.photos + 1).astype(str) if table.sites is None else table.sites[kept]
    dataset = PlotDataset(
        orthophotos, size, places, tiles, table.values.to_numpy()[kept], table.units, sites
    )
    dataset.check_labels(np.ones(len(places), bool))
    return dataset


class PlotSplit(NamedTuple):
    """Masks over the plots."""

    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def assign_folds(
    dataset: PlotDataset, chosen: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Each plot's fold, or -1. Plots with the same gaps are dealt together, to spread those too."""
    photos, gaps = (
        dataset.places.photos,
        np.isnan(dataset.labels).dot(2 ** np.arange(len(dataset.units))),
    )
    groups = sorted(set(zip(gaps[chosen], photos[chosen], strict=True)))
    members = (np.flatnonzero(chosen & (gaps == g) & (photos == p)) for g, p in groups)
    order = np.concatenate([_in_order(dataset.places.centres, plots) for plots in members])
    cards = [generator.permutation(FOLDS) for _ in range(0, len(order), FOLDS)]
    folds = np.full(len(chosen), -1)
    folds[order] = np.concatenate(cards)[: len(order)]
    return folds


def _in_order(centres: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Halve the plots across their longer extent, down to groups of one plot a fold."""
    if len(chosen) <= FOLDS:
        return chosen
    along = centres[chosen, np.ptp(centres[chosen], axis=0).argmax()]
    halves = np.split(
        chosen[np.argsort(along, kind="stable")], [-(-len(chosen) // (2 * FOLDS)) * FOLDS]
    )
    return np.concatenate([_in_order(centres, half) for half in halves])


def cross_validation_splits(dataset: PlotDataset, folds: np.ndarray) -> Iterator[PlotSplit]:
    """Three fifths to train on, one to validate and one to test, as in the paper."""
    for fold in range(FOLDS):
        yield split_without_overlap(dataset, folds >= 0, folds == (fold + 1) % FOLDS, folds == fold)


def split_without_overlap(
    dataset: PlotDataset, learning: np.ndarray, validation: np.ndarray, test: np.ndarray
) -> PlotSplit:
    """Without the plots that share ground with a test plot."""
    learning = learning & ~dataset.places.overlap(
        dataset.places[test], dataset.orthophotos, _SHARED * dataset.side
    )
    split = PlotSplit(learning & ~validation, learning & validation, test)
    if np.isfinite(dataset.labels[split.training]).sum(0).min() < 3 or not split.validation.any():
        raise LabelError(
            f"Squares of {dataset.size:g} m around the plots overlap so much that none can be "
            "tested apart. Pass a smaller size=, or plots that lie further apart."
        )
    return split


class Unlabelled:
    def __init__(self, dataset: PlotDataset, most: int, generator: np.random.Generator) -> None:
        self.dataset, self._lock = dataset, Lock()
        self._kept: LRUCache[object, np.ndarray] = LRUCache(_KEPT_BYTES, lambda tile: tile.nbytes)
        step = dataset.side // 2
        counts = np.array(
            [
                resampled.photo.grid.shape / resampled.ratios // step - 1
                for resampled in dataset.orthophotos
            ]
        )
        counts = counts.clip(min=0).astype(int)
        ends = counts.prod(1).cumsum()
        drawn = generator.choice(ends[-1], min(_TRIES * most, ends[-1]), replace=False)
        photos = np.searchsorted(ends, drawn, "right")
        cells = np.divmod(ends[photos] - 1 - drawn, counts[photos, 1])
        self._all, usable = PlotPositions(photos, (np.stack(cells, 1) + 1.0) * step), list[int]()
        for number in range(len(drawn)):
            if len(usable) < most and np.isfinite(self.read([number])).mean() >= _LEAST_SEEN:
                usable.append(number)
        self.numbers = np.array(usable, int)

    def read(self, numbers: np.ndarray | list[int]) -> np.ndarray:
        return np.stack([self._tile(int(number)) for number in numbers])

    @cachedmethod(lambda self: self._kept, lock=lambda self: self._lock)
    def _tile(self, number: int) -> np.ndarray:
        resampled = self.dataset.orthophotos[self._all.photos[number]]
        return resampled.tile(self._all.centres[number], self.dataset.side)

    def allowed(self, split: PlotSplit) -> np.ndarray:
        """Those that overlap no plot but the training ones, in orthophotos that have such plots.

        Where few tiles touch any plot, all of these go, so that every split has the same.
        """
        dataset, places = self.dataset, self._all[self.numbers]
        ours = np.isin(places.photos, dataset.places.photos[split.training])
        clear, clear_of_all = (
            ours & ~places.overlap(plots, dataset.orthophotos, dataset.side)
            for plots in (dataset.places[~split.training], dataset.places)
        )
        if not clear.any():
            raise CubeError(
                "No ground is left for unlabelled tiles beside the held-out plots. Pass the whole "
                "orthophoto, or method='forest'."
            )
        return self.numbers[clear_of_all if clear_of_all.sum() >= 0.9 * clear.sum() else clear]
