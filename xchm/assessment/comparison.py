"""Compare a map with a reference, and sum its errors in bins of any variables in one pass."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from xchm.assessment.validated_map import ValidatedMap, flag_share, map_windows, read_window
from xchm.core.windows import Window, shifted, tight_window
from xchm.errors import LabelError, XchmError, warn
from xchm.imagery.layer_sources import is_lazy_file
from xchm.mapping.attributes import original_bounds
from xchm.reference.labels import LabelOptions, Labels
from xchm.reference.quantities import COVARIATE, check_units, without_nodata
from xchm.reference.rasters import ReferenceRaster, open_raster, raster_labels
from xchm.reference.sources import Reference, grid_labels
from xchm.uncertainty.binning import BinnedSums, Binning, add_values, fine_bins
from xchm.uncertainty.metrics import sum_terms

RasterLike = xr.DataArray | xr.Dataset | str | os.PathLike[str]
type BinVariables = Mapping[str, BinVariable]
type SumsByName = dict[str, BinnedSums]

PAIRS = "pairs"
_PAIR_BINS = 200
_FLAT = -1.0  # The aspect that ArcGIS and others give to ground that is flat.


@dataclass(frozen=True, eq=False)
class Comparison:
    """A map, and a reference on its grid."""

    validated: ValidatedMap
    labels: Labels
    include_seen: bool
    # The scored windows outside the area that predict mapped. They show that maps were merged.
    _merged_windows: list[Window] = field(default_factory=list)

    @classmethod
    def of(
        cls, validated: ValidatedMap, reference: Reference, arguments: Mapping[str, Any]
    ) -> Comparison:
        """Grid the reference. ``arguments`` are a verb's: ``include_seen`` and label options."""
        if validated.is_change:
            raise XchmError(
                f"A map of {validated.name} can't be scored against a reference. Score each "
                "year's map."
            )
        options = LabelOptions(**validated.errors.label_options | given_label_options(arguments))
        labels = grid_labels(reference, validated.grid, options.for_target_in(validated.units))
        check_units([labels.units], validated.units, "map")
        if validated.footprint is None and not arguments["include_seen"]:
            advice = (
                "The map does not say where its model's plots lie, so they can't be left out of "
                "the score. Name that model first, with xchm.set_options(model=...) or "
                "$XCHM_MODEL. If none of this reference trained it, pass include_seen=True."
            )
            if labels.of_points:
                raise LabelError(advice)
            warn(advice)
        return cls(validated, labels, arguments["include_seen"])

    def attrs(self, kind: str) -> dict[str, Any]:
        """Give a table's attributes. Call it after scoring, which finds out about a merge."""
        split = "pixels that the model was neither trained nor calibrated on"
        footprint = self.validated.footprint
        if self.include_seen or self._merged_windows or not (footprint and footprint.regions):
            split = "all pixels, any that the model was trained or calibrated on too"
        return self.validated.table_attrs(kind) | {"split": split}

    def read_labels(self, window: Window) -> np.ndarray:
        """Read the labels of a window, with NaN for those that are not scored."""
        values = self.labels.read(window)
        if not self.include_seen and np.isfinite(values).any():
            values[self.validated.seen(self.validated.grid[window])] = np.nan
        return values

    def extent(self) -> Window:
        """Find the smallest window that holds all labels that are scored."""

        def labelled_part(window: Window) -> Window | None:
            known = np.isfinite(self.read_labels(window))
            return shifted(tight_window(known), window) if known.any() else None

        found = map_windows(labelled_part, self.validated.windows, "Finding labels")
        if not (parts := [part for part in found if part]):
            raise self._nothing_to_score()
        rows, columns = (
            slice(min(span.start for span in spans), max(span.stop for span in spans))
            for spans in zip(*parts, strict=True)
        )
        return rows, columns

    def binned_sums(
        self, variables: BinVariables, pairs: bool = False, optional: Collection[str] = ()
    ) -> SumsByName:
        """Sum the errors in the bins of each variable.

        ``pairs`` adds a histogram of labels against estimates, under the name `PAIRS`. A variable
        with no pixel in its bins is an error. If it is ``optional``, it is left out instead.
        """
        totals: SumsByName = {}
        work = partial(self._sum_window, variables, pairs)
        for found in map_windows(work, self.validated.windows, "Scoring"):
            for name, sums in found.items():
                totals[name] = sums.merged(totals[name]) if name in totals else sums
        if not totals:
            raise self._nothing_to_score()
        if self._merged_windows and not self.include_seen:
            warn(
                "This map was merged from several, and records only the first one's model. If the "
                "others were trained on this reference, the score flatters them. Score each apart."
            )
        for name, variable in variables.items():
            if totals[name].sums.empty and name not in optional:
                raise XchmError(
                    f"No scored pixel has a value of {variable.name} within the bins. Check the "
                    "raster's extent and nodata, and the bins' edges."
                )
        return {name: found for name, found in totals.items() if not found.sums.empty}

    def _sum_window(self, variables: BinVariables, pairs: bool, window: Window) -> SumsByName:
        validated, labels = self.validated, self.read_labels(window)
        if not np.isfinite(labels).any():
            return {}
        tight = tight_window(np.isfinite(labels))
        labels, window = labels[tight], shifted(tight, window)
        layers = {n: v.source for n, v in variables.items() if isinstance(v.source, xr.Variable)}
        wanted = [*validated.layers, *layers.values()]
        estimate, variance, flag, *others = read_window(wanted, window)
        estimate, flag = validated.check(estimate, variance), flag_share(flag)
        known = np.isfinite(labels) & np.isfinite(estimate) & (variance > 0)
        if not known.any():
            return {}
        if self._is_outside_original(shifted(tight_window(known), window)):
            self._merged_windows.append(window)
        pixels = np.array([part[known] for part in (estimate, variance, labels, flag)], np.float32)
        on_grid, values, indices = dict(zip(layers, others, strict=True)), {}, {}
        for name, variable in variables.items():
            if isinstance(variable.source, xr.Variable):
                values[name] = without_nodata(on_grid[name][known])
            elif isinstance(variable.source, Labels):
                values[name] = variable.source.read(window)[known]
            else:
                values[name] = variable.source(*pixels[:3])
            values[name] = variable.binning.wrapped(values[name])
            indices[name] = variable.binning.assign(values[name])
        bins = [(index.places, len(index.bins)) for index in indices.values()]
        sums = sum_terms(pixels, bins, validated.errors.calibration.residuals, validated.floor)
        named = zip(indices, sums, strict=True)
        found = {name: add_values(table, values[name], indices[name]) for name, table in named}
        if pairs:
            found[PAIRS] = _pair_histogram(np.array([labels[known], estimate[known]], np.float32))
        return found

    def _is_outside_original(self, window: Window) -> bool:
        if (bounds := original_bounds(self.validated.data.attrs, self.validated.grid)) is None:
            return False
        part = self.validated.grid[window]
        excess = np.subtract(part.bounds, bounds) * [-1, -1, 1, 1]
        return bool(excess.max() > 1.5 * part.pixel_width)

    def _nothing_to_score(self) -> LabelError:
        if any(np.isfinite(self.read_labels(window)).any() for window, _ in self.labels.tiles()):
            return LabelError("The map is NaN wherever it could be scored. Check its n_obs.")
        return LabelError(
            "The model was trained or calibrated on every pixel of this reference, so a score "
            "would flatter it. Pass other ground, read model.scores, or pass include_seen=True."
        )


def given_label_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the label options that the user has set. A verb's ``target`` is not one of them."""
    given = LabelOptions.given_in({**arguments, "target": None})
    for name in "sensitivity", "power_beams", "night":  # Their defaults are not None.
        if given.get(name) == getattr(LabelOptions, name):
            del given[name]
    return given


def _pair_histogram(values: np.ndarray) -> BinnedSums:
    """Count the pixels in square bins of the two rows of ``values``."""
    (rows, columns), bins, power = fine_bins(values, _PAIR_BINS, base=2)
    counts = np.bincount(rows * len(bins) + columns)
    used = np.flatnonzero(counts)
    index = [bins[part] for part in np.divmod(used, len(bins))]
    return BinnedSums(pd.DataFrame({"count": counts[used]}, index), power, 2)


@dataclass(frozen=True, eq=False)
class BinVariable:
    """A variable by whose value the errors are binned.

    ``source`` is a layer on the map's grid, a raster that is brought onto that grid, or a function
    of the scored pixels' estimates, variances and labels.
    """

    source: xr.Variable | Labels | Callable[..., np.ndarray]
    binning: Binning
    name: str
    units: str | None = None


def raster_variable(validated: ValidatedMap, by: Any, bins: Any) -> BinVariable:
    """Make the variable for a raster, its path, or the name of one of the map's layers."""
    is_own = isinstance(by, str) and by in validated.data
    raster = open_user_raster(validated.data[by] if is_own else by, "raster to bin by", validated)
    values = raster.values
    stem = Path(raster.name).stem if isinstance(by, str | os.PathLike) else "value"
    name = str(values.attrs.get("long_name") or values.name or stem)
    is_aspect = "aspect" in f"{name} {values.name} {stem}".lower()
    period = values.attrs.get("period") or (360 if is_aspect else None)
    whole = _is_whole(values)
    if is_aspect and "period" not in values.attrs:  # Our own aspect uses NaN for flat ground.
        raster = replace(raster, missing=_FLAT)
    binning = Binning.of(bins, period=period, whole=whole)
    if values.chunks and raster.grid.matches(validated.grid) and raster.is_decoded:
        # It may come from the same lazy map, so it is computed together with the map's layers.
        return BinVariable(values.variable, binning, name, raster.units)
    nearest = bool(whole or period)  # Classes and directions can't be averaged.
    labels = raster_labels([raster], validated.grid, _any_quantity("raster"), nearest=nearest)
    return BinVariable(labels, binning, name, raster.units)


def open_user_raster(
    source: Any, what: str, validated: ValidatedMap | None = None
) -> ReferenceRaster:
    """Open a raster that is not a reference, such as a DEM. Messages call it ``what``."""
    if not isinstance(source, str | os.PathLike | xr.DataArray | xr.Dataset):
        raise XchmError(f"The {what} is a path or an xarray object; got {type(source).__name__}.")
    return open_raster(source, _any_quantity(what), validated.grid if validated else None)


def _any_quantity(called: str) -> LabelOptions:
    return LabelOptions(target=COVARIATE, called=called)


def _is_whole(values: xr.DataArray) -> bool:
    """Say whether a raster holds whole numbers, even if masking has turned them into floats.

    A lazy raster is judged by its file's data type and by a sample from its middle.
    """
    facts = values.attrs | values.encoding
    if facts.get("scale_factor", 1) != 1 or facts.get("add_offset", 0) != 0:
        return False
    if values.dtype.kind in "biu":
        return True
    if values.chunks or is_lazy_file(values.variable):
        if np.dtype(facts.get("rasterio_dtype") or facts.get("dtype", float)).kind not in "iu":
            return False
        middle = tuple(slice(max(size // 2 - 256, 0), size // 2 + 256) for size in values.shape)
        values = values[middle]
    return not any(((np.floor(row) < row) | (abs(row) > 2**31)).any() for row in np.asarray(values))
