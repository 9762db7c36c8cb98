"""The plots with their imagery, checked and ready to learn from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xchm.errors import CubeError, LabelError
from xchm.imagery.ortho.bands import best_set
from xchm.imagery.ortho.lens import Lens
from xchm.imagery.ortho.photo import DIM, check_brightness, check_plot_size, open_photo
from xchm.model.plot_spec import SIDES, SIZES
from xchm.reference.plots import Targets, read_plots
from xchm.training.plots.placing import Places, place, plot_size
from xchm.training.recipe import check_range

FEWEST_PLOTS = 15
_MOST_BYTES = 4e9


@dataclass(frozen=True, eq=False)
class Study:
    """``labels`` are (plot, target), with NaN for gaps. ``sites`` are names."""

    lenses: Sequence[Lens]
    size: float
    places: Places
    tiles: np.ndarray
    labels: np.ndarray
    units: dict[str, str | None]
    sites: np.ndarray

    @property
    def side(self) -> int:
        return self.tiles.shape[-1]

    @property
    def bands(self) -> tuple[str, ...]:
        return tuple(self.lenses[0].bands)

    @property
    def floors(self) -> np.ndarray:
        return np.where(np.nanmin(self.labels, 0) >= 0, 0, -np.inf)

    @property
    def simulated(self) -> bool:
        return any(lens.photo.simulated for lens in self.lenses)

    def check_labels(self, chosen: np.ndarray) -> None:
        for name, values in zip(self.units, self.labels[chosen].T, strict=True):
            known = values[np.isfinite(values)]
            if len(known) < FEWEST_PLOTS or not np.ptp(known):
                raise LabelError(
                    f"{name} has {len(known)} plots to learn from, with {len(set(known))} "
                    f"different values. It needs {FEWEST_PLOTS} plots whose values vary."
                )


def open_study(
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
) -> Study:
    listed = orthophotos if isinstance(orthophotos, list | tuple) else [orthophotos]
    if not (photos := [open_photo(source, bands) for source in listed]):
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
    lenses = [Lens(photo, used, size / side, white) for photo in photos]

    kept, places, tiles = place(table, lenses, side, skip_outside)
    sites = (places.photos + 1).astype(str) if table.sites is None else table.sites[kept]
    study = Study(lenses, size, places, tiles, table.values.to_numpy()[kept], table.units, sites)
    study.check_labels(np.ones(len(places), bool))
    return study
