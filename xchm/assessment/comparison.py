"""Set a map beside a reference, and tally its errors in any number of ways at once."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from xchm.assessment.validated_map import ValidatedMap, flag_share, map_windows, read, tiling
from xchm.core.validation import check_keywords
from xchm.core.windows import Window, shifted, tight_window
from xchm.errors import LabelError, XchmError, warn
from xchm.imagery.origins import is_lazy_file
from xchm.mapping.edits import original_bounds
from xchm.model.footprint import Footprint
from xchm.reference.labels import LabelOptions, Labels
from xchm.reference.quantities import COVARIATE, check_units, measured
from xchm.reference.rasters import ReferenceRaster, open_raster, raster_labels
from xchm.reference.sources import KEYWORDS, Reference, grid_labels
from xchm.uncertainty.binning import BinnedSums, Binning, add_values, fine_bins
from xchm.uncertainty.metrics import sum_terms

PAIRS = "pairs"
_PAIR_BINS = 200

ANY_QUANTITY = LabelOptions(target=COVARIATE)
_FLAT = -1.0  # The aspect that ArcGIS and others give to ground that faces nowhere.


@dataclass(frozen=True, eq=False)
class BinVariable:
    """What to bin by: a layer on the map's grid, a raster brought onto it, or a function.

    That takes the scored pixels' rows of estimate, variance, label and flag.
    """

    source: xr.Variable | Labels | Callable[[np.ndarray], np.ndarray]
    binning: Binning
    name: str
    units: str | None = None


@dataclass(frozen=True, eq=False)
class Comparison:
    validated: ValidatedMap
    labels: Labels
    include_seen: bool
    # Scored windows beyond the map that predict made, as in a merge of several maps.
    _beyond: list[Window] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        validated: ValidatedMap,
        reference: Reference,
        include_seen: bool,
        keywords: dict[str, Any],
    ) -> Comparison:
        check_keywords(keywords, KEYWORDS - {"target"})
        if validated.is_change:
            raise XchmError(
                f"A map of {validated.name} can't be scored against a reference. Score each year's map."
            )
        label_options = LabelOptions(**validated.errors.label_options | keywords).for_target_in(
            validated.units
        )
        labels = grid_labels(reference, validated.grid, label_options)
        check_units([labels.units], validated.units, "map")
        if validated.footprint is None and not include_seen:
            advice = (
                "The map does not say where its model's plots lie, so they can't be left out of "
                "the score. Name that model first, with xchm.set_options(model=...) or "
                "$XCHM_MODEL. If none of this reference trained it, pass include_seen=True."
            )
            if labels.of_points:
                raise LabelError(advice)
            warn(advice)
        return cls(validated, labels, include_seen)

    def attrs(self, kind: str) -> dict[str, Any]:
        split = "pixels that the model was neither trained nor calibrated on"
        if (
            self.include_seen
            or self._beyond
            or not (self.validated.footprint or Footprint()).regions
        ):
            split = "all pixels, any that the model was trained or calibrated on too"
        return self.validated.table_attrs(kind) | {"split": split}

    def read_labels(self, window: Window) -> np.ndarray:
        """The labels that count."""
        values = self.labels.read(window)
        if not self.include_seen and np.isfinite(values).any():
            values[self.validated.seen(self.validated.grid[window])] = np.nan
        return values

    def extent(self) -> Window:
        """The smallest window that holds the labels that count."""

        def edges(window: Window) -> list[list[int]]:
            known = np.isfinite(self.read_labels(window))
            tight = shifted(tight_window(known), window) if known.any() else ()
            return [[span.start, span.stop] for span in tight]

        found = map_windows(
            edges, list(tiling(self.validated.layers[0]).values()), "Finding labels"
        )
        if not len(spans := np.array([some for some in found if some])):
            raise self._nothing_to_score()
        rows, columns = map(
            slice, spans[..., 0].min(0).tolist(), spans[..., 1].max(0).tolist(), strict=True
        )
        return rows, columns

    def binned_sums(
        self,
        variables: Mapping[str, BinVariable],
        pairs: bool = False,
        optional: Collection[str] = (),
    ) -> dict[str, BinnedSums]:
        """``pairs`` adds a histogram of labels against estimates, under `PAIRS`.

        An ``optional`` key that bins no pixel is left out, and any other refused.
        """
        windows, totals = list(tiling(self.validated.layers[0]).values()), dict[str, BinnedSums]()
        for found in map_windows(
            lambda window: self._sum_window(window, variables, pairs), windows, "Scoring"
        ):
            totals |= {
                name: new.merged(totals[name]) if name in totals else new
                for name, new in found.items()
            }
        if not totals:
            raise self._nothing_to_score()
        if self._beyond and not self.include_seen:
            warn(
                "This map was merged from several, and records only the first one's model. If the "
                "others were trained on this reference, the score flatters them. Score each apart."
            )
        for name, key in variables.items():
            if totals[name].sums.empty and name not in optional:
                raise XchmError(
                    f"No scored pixel has a value of {key.name} within the bins. Check the "
                    "raster's extent and nodata, and the bins' edges."
                )
        return {name: found for name, found in totals.items() if not found.sums.empty}

    def _is_beyond(self, window: Window) -> bool:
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

    def _sum_window(
        self, window: Window, variables: Mapping[str, BinVariable], pairs: bool
    ) -> dict[str, BinnedSums]:
        labels = self.read_labels(window)
        if not np.isfinite(labels).any():
            return {}
        tight = tight_window(np.isfinite(labels))
        labels, window = labels[tight], shifted(tight, window)
        layers = {
            n: key.source for n, key in variables.items() if isinstance(key.source, xr.Variable)
        }
        estimate, variance, flag, *others = read([*self.validated.layers, *layers.values()], window)
        estimate, flag = self.validated.check(estimate, variance), flag_share(flag)
        known = np.isfinite(labels) & np.isfinite(estimate) & (variance > 0)
        if not known.any():
            return {}
        if self._is_beyond(shifted(tight_window(known), window)):
            self._beyond.append(window)
        pixels = np.array([part[known] for part in (estimate, variance, labels, flag)], np.float32)
        values = {name: measured(layer[known]) for name, layer in zip(layers, others, strict=True)}
        for name, key in variables.items():
            if isinstance(key.source, Labels):
                values[name] = key.source.read(window)[known]
            elif not isinstance(key.source, xr.Variable):
                values[name] = key.source(pixels)
        values = {name: key.binning.wrapped(values[name]) for name, key in variables.items()}
        index = {name: key.binning.assign(values[name]) for name, key in variables.items()}
        bins = [(places, len(found)) for places, found, _ in index.values()]
        sums = sum_terms(
            pixels, bins, self.validated.errors.calibration.residuals, self.validated.floor
        )
        found = {
            n: add_values(s, values[n], index[n]) for n, s in zip(variables, sums, strict=True)
        }
        return found | ({PAIRS: _pairs(pixels[[2, 0]])} if pairs else {})


def _pairs(values: np.ndarray) -> BinnedSums:
    (rows, columns), bins, power = fine_bins(values, _PAIR_BINS, base=2)
    counts = np.bincount(rows * len(bins) + columns)
    used = np.flatnonzero(counts)
    index = [bins[part] for part in np.divmod(used, len(bins))]
    return BinnedSums(pd.DataFrame({"count": counts[used]}, index), power, 2)


def open_user_raster(
    source: Any, what: str, validated: ValidatedMap | None = None
) -> ReferenceRaster:
    if not isinstance(source, str | os.PathLike | xr.DataArray | xr.Dataset):
        raise XchmError(f"The {what} is a path or an xarray object; got {type(source).__name__}.")
    try:
        return open_raster(source, ANY_QUANTITY, validated and validated.grid)  # type: ignore[arg-type]
    except LabelError as error:
        cause = str(error).replace("he reference", f"he {what}")
        raise XchmError(cause.replace("Pass it, as crs=", "Set it, as .rio.write_crs")) from None


def raster_variable(validated: ValidatedMap, by: Any, bins: Any) -> BinVariable:
    is_own = isinstance(by, str) and by in validated.data
    raster = open_user_raster(validated.data[by] if is_own else by, "raster to bin by", validated)
    values = raster.values
    stem = Path(raster.name).stem if isinstance(by, str | os.PathLike) else "value"
    name = str(values.attrs.get("long_name") or values.name or stem)
    is_aspect = "aspect" in f"{name} {values.name} {stem}".lower()
    period, whole = values.attrs.get("period") or (360 if is_aspect else None), _is_whole(values)
    if is_aspect and "period" not in values.attrs:  # Our own aspect has it, and has no such code.
        raster = replace(raster, missing=_FLAT)
    binning = Binning.of(bins, period=period, whole=whole)
    if values.chunks and raster.grid.matches(validated.grid) and raster.is_decoded:
        # It may stem from the same lazy map.
        return BinVariable(values.variable, binning, name, raster.units)
    try:
        # A mean of classes or of directions is neither.
        labels = raster_labels(
            [raster], validated.grid, ANY_QUANTITY, nearest=bool(whole or period)
        )
    except LabelError as error:
        cause = str(error).replace("reference", "raster").replace("cube", "map")
        raise XchmError(cause) from None
    return BinVariable(labels, binning, name, raster.units)


def _is_whole(values: xr.DataArray) -> bool:
    """Masking turns integers into floats. Of a lazy raster, the file's type and a sample tell."""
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
