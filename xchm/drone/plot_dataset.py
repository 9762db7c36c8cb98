"""The field plots with their imagery, their cross-validation splits, and unlabelled tiles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cachedmethod

from xchm.core.validation import check_range
from xchm.drone.field_plots import PlotPositions, Targets, locate_plots, plot_size, read_plots
from xchm.drone.orthophoto import (
    DIM,
    ResampledOrthophoto,
    check_brightness,
    check_plot_size,
    common_bands,
    open_orthophoto,
)
from xchm.errors import CubeError, LabelError
from xchm.model.spec import SIDES, SIZES

FOLDS = 5
FEWEST_PLOTS = 15
_MOST_BYTES = 4e9  # For the tiles of all plots.
_OVERLAP = 0.9  # Plots that are nearer than this share of a side have ground in common.

_LEAST_VISIBLE = 0.9  # An unlabelled tile is used only if this share of it has imagery.
_CACHE_BYTES = 2**30  # For unlabelled tiles.
_TRIES = 4  # Positions tried for each unlabelled tile, as a flight seldom fills its rectangle.


@dataclass(frozen=True, eq=False)
class PlotDataset:
    """Field plots with the imagery of each.

    ``tiles`` are (plot, band, y, x), and ``size`` metres wide. ``labels`` are (plot, target), with
    NaN for gaps. ``sites`` names each plot's site.
    """

    orthophotos: Sequence[ResampledOrthophoto]
    size: float
    positions: PlotPositions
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
        """Return each target's lowest possible value, which is 0 if no label is negative."""
        return np.where(np.nanmin(self.labels, 0) >= 0, 0, -np.inf)

    @property
    def simulated(self) -> bool:
        return any(resampled.source.simulated for resampled in self.orthophotos)

    def check_labels(self, chosen: np.ndarray) -> None:
        """Refuse a target that has too few values among the chosen plots, or only equal ones."""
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
    skip_outside: bool = False,
    **table_options: Any,
) -> PlotDataset:
    """Read the plots, and cut their tiles from the orthophotos. `fit_plots` lists the options."""
    listed = orthophotos if isinstance(orthophotos, list | tuple) else [orthophotos]
    if not (images := [open_orthophoto(source, bands) for source in listed]):
        raise CubeError("The list of orthophotos is empty. Check the pattern that made it.")
    used = common_bands([image.names for image in images], [image.name for image in images])
    table = read_plots(plots, targets, **table_options)
    size = check_range("size", plot_size(table, images[0]) if size is None else size, *SIZES)

    # A tile's side is even, and pixels are averaged if it would be too large.
    pixel = max(image.metres.mean() for image in images)
    side = 2 * round(size / pixel / np.ceil(size / pixel / SIDES[1]) / 2)
    if side < SIDES[0]:
        raise CubeError(
            f"A plot of {size:g} m is {size / pixel:.1f} px wide in this imagery, and needs "
            f"{SIDES[0]}. Pass the plots' side in metres, as size={SIDES[0] * pixel:.2g} or more."
        )
    if 4 * len(table.names) * len(used) * side**2 > _MOST_BYTES:
        raise LabelError(f"{len(table.names):,} plots of {side} px take over 4 GB. Select fewer.")
    brightness = images[0].brightness
    for image in images:
        check_brightness(image, brightness, images[0].name)
        check_plot_size(image, size)
    white = 1.0 if brightness >= DIM else 1.25 * brightness
    resampled = [ResampledOrthophoto(image, used, size / side, white) for image in images]

    kept, places, tiles = locate_plots(table, resampled, side, skip_outside)
    numbers = places.orthophoto_numbers + 1
    sites = numbers.astype(str) if table.sites is None else table.sites[kept]
    labels = table.values.to_numpy()[kept]
    dataset = PlotDataset(resampled, size, places, tiles, labels, table.units, sites)
    dataset.check_labels(np.ones(len(places), bool))
    return dataset


class PlotSplit(NamedTuple):
    """Three masks over the plots."""

    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def assign_folds(
    dataset: PlotDataset, chosen: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Give each chosen plot a fold, and the others -1, so that every fold spans the whole area.

    Plots that lack the same targets are assigned together, so that the gaps are spread evenly too.
    """
    images = dataset.positions.orthophoto_numbers
    gaps = np.isnan(dataset.labels).dot(2 ** np.arange(len(dataset.units)))  # One bit per target.
    groups = sorted(set(zip(gaps[chosen], images[chosen], strict=True)))
    members = (np.flatnonzero(chosen & (gaps == gap) & (images == image)) for gap, image in groups)
    order = np.concatenate([_spatial_order(dataset.positions.centres, plots) for plots in members])
    shuffled = [generator.permutation(FOLDS) for _ in range(0, len(order), FOLDS)]
    folds = np.full(len(chosen), -1)
    folds[order] = np.concatenate(shuffled)[: len(order)]
    return folds


def _spatial_order(centres: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Order plots so that each run of `FOLDS` are neighbours, by halving their longer extent."""
    if len(chosen) <= FOLDS:
        return chosen
    along = centres[chosen, np.ptp(centres[chosen], axis=0).argmax()]
    middle = FOLDS * math.ceil(len(chosen) / (2 * FOLDS))
    halves = np.split(chosen[np.argsort(along, kind="stable")], [middle])
    return np.concatenate([_spatial_order(centres, half) for half in halves])


def cross_validation_splits(dataset: PlotDataset, folds: np.ndarray) -> Iterator[PlotSplit]:
    """Yield splits with three fifths to train, one to validate and one to test, as in the paper."""
    for fold in range(FOLDS):
        yield split_without_overlap(dataset, folds >= 0, folds == (fold + 1) % FOLDS, folds == fold)


def split_without_overlap(
    dataset: PlotDataset, learning: np.ndarray, validation: np.ndarray, test: np.ndarray
) -> PlotSplit:
    """Make a split that does not learn from any plot that shares ground with a test plot."""
    places, reach = dataset.positions, _OVERLAP * dataset.side
    learning = learning & ~places.overlap(places[test], dataset.orthophotos, reach)
    split = PlotSplit(learning & ~validation, learning & validation, test)
    if np.isfinite(dataset.labels[split.training]).sum(0).min() < 3 or not split.validation.any():
        raise LabelError(
            f"Squares of {dataset.size:g} m around the plots overlap so much that none can be "
            "tested apart. Pass a smaller size=, or plots that lie further apart."
        )
    return split


class UnlabelledTiles:
    """Up to ``most`` random tiles of the orthophotos. ``numbers`` are those with enough imagery."""

    def __init__(self, dataset: PlotDataset, most: int, seed: int) -> None:
        self.dataset, self._lock = dataset, Lock()
        self._cache: LRUCache[object, np.ndarray] = LRUCache(_CACHE_BYTES, lambda tile: tile.nbytes)
        step, generator = dataset.side // 2, np.random.default_rng(seed)
        shapes = np.array([image.source.grid.shape / image.ratios for image in dataset.orthophotos])
        counts = (shapes // step - 1).clip(min=0).astype(int)
        ends = counts.prod(1).cumsum()
        drawn = generator.choice(ends[-1], min(_TRIES * most, ends[-1]), replace=False)
        images = np.searchsorted(ends, drawn, "right")
        cells = np.divmod(ends[images] - 1 - drawn, counts[images, 1])
        self._all, usable = PlotPositions(images, (np.stack(cells, 1) + 1.0) * step), list[int]()
        for number in range(len(drawn)):
            if len(usable) < most and np.isfinite(self.read([number])).mean() >= _LEAST_VISIBLE:
                usable.append(number)
        self.numbers = np.array(usable, int)

    def read(self, numbers: np.ndarray | list[int]) -> np.ndarray:
        return np.stack([self._tile(int(number)) for number in numbers])

    @cachedmethod(lambda self: self._cache, lock=lambda self: self._lock)
    def _tile(self, number: int) -> np.ndarray:
        resampled = self.dataset.orthophotos[self._all.orthophoto_numbers[number]]
        return resampled.tile(self._all.centres[number], self.dataset.side)

    def allowed(self, split: PlotSplit) -> np.ndarray:
        """Choose the tiles that a split may learn from.

        They lie in orthophotos that have training plots, and overlap no plot but those. If few
        tiles touch any plot, all of these are dropped, so that every split gets the same tiles.
        """
        dataset, places = self.dataset, self._all[self.numbers]
        with_plots = dataset.positions.orthophoto_numbers[split.training]
        ours = np.isin(places.orthophoto_numbers, with_plots)
        clear, clear_of_all = (
            ours & ~places.overlap(plots, dataset.orthophotos, dataset.side)
            for plots in (dataset.positions[~split.training], dataset.positions)
        )
        if not clear.any():
            raise CubeError(
                "No ground is left for unlabelled tiles beside the held-out plots. Pass the whole "
                "orthophoto, or method='forest'."
            )
        return self.numbers[clear_of_all if clear_of_all.sum() >= 0.9 * clear.sum() else clear]
