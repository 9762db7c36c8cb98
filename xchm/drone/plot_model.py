"""A model of field plots in drone imagery.

The squares are centred on the corners of cells half a plot wide, counted from the orthophoto's
corner. A tile is read one row of cells at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from xchm.core.display import render
from xchm.core.grid import Frame, Grid
from xchm.core.windows import Window, spans
from xchm.drone.orthophoto import (
    ResampledOrthophoto,
    check_brightness,
    check_plot_size,
    open_orthophoto,
)
from xchm.errors import CubeError, ModelError
from xchm.mapping.attributes import (
    _FLAG,
    FOOTPRINT,
    ErrorRecord,
    _common_attrs,
    _target_attrs,
    _variables,
    without_plots,
)
from xchm.mapping.edits import origin_attrs, with_checksum
from xchm.mapping.graph import TILE_TASK, pick_layers, tile_shape
from xchm.mapping.scheduling import assign_device
from xchm.model.model import MISFIT, Model
from xchm.model.spec import SPLIT, PlotSpec

if TYPE_CHECKING:
    from xchm.drone.methods import PlotPredictor


_LEAST_MAPPED = 0.45  # Of a square. One on a straight edge shows half.
PIXELS_A_CELL = 4
_TILE_PIXELS, _MOST_CELLS = 3100, 64  # A tile's side in the orthophoto's pixels, and in cells.


@dataclass(frozen=True, eq=False, repr=False)
class PlotModel(Model):
    """What ``fit_plots`` gives. Its ``scores`` are by split and target."""

    spec: PlotSpec  # type: ignore[assignment]

    def predictor(self, device: str = "cpu") -> PlotPredictor:
        spec = self.spec
        if spec.method == "forest":
            from xchm.drone.features import Features
            from xchm.drone.forest import Forests

            return Forests(
                Features(spec.bands, spec.side, spec.levels), self.weights, len(spec.targets)
            )
        from xchm.drone.regressors import Regressor
        from xchm.engines.devices import choose_device

        sizes = len(spec.bands), len(spec.targets)
        return Regressor.from_weights(spec.method, *sizes, self.weights).to(choose_device(device))

    def check(self) -> None:
        """Try it on a plain tile."""
        from xchm.drone.methods import estimate

        try:
            estimate(self.predictor(), np.ones((1, len(self.spec.bands), 8, 8), np.float32))
        except ModelError:
            raise
        except LookupError, RuntimeError, TypeError, ValueError:
            raise ModelError(MISFIT) from None

    def _repr_html_(self) -> str:
        return render("plot_model.html", spec=self.spec, identity=self.identity)

    def __repr__(self) -> str:
        spec = self.spec
        lines = [
            f"<xchm.Model {self.identity[:12]}> {spec.method} for plots of {spec.size:g} m"
            + ", on simulated data" * spec.simulated,
            f"  input: {' '.join(spec.bands)} at {spec.size / spec.side:.3g} m or finer",
        ]
        for target, s in zip(spec.targets, spec.scores.values(), strict=False):
            lines.append(
                f"  {target.name}{f' [{target.units}]' * bool(target.units)}, {SPLIT}: MAE "
                f"{s['mae']:.3g}, RMSE {s['rmse']:.3g}, r {s['r']:.2f}, 90% intervals cover "
                f"{s['coverage_90']:.0%} ({s['plots']:.0f} plots)"
            )
        return "\n".join(lines)


def map_grid(resampled: ResampledOrthophoto, side: int) -> Grid:
    grid, steps = resampled.photo.grid, resampled.ratios * side / 2 / PIXELS_A_CELL
    rows, columns = np.maximum(np.rint(grid.shape / steps), 1).astype(int).tolist()
    west, _, _, north = grid.bounds
    assert grid.crs is not None
    size = grid.pixel_width * steps[1], grid.pixel_height * steps[0]
    return Frame(grid.crs.to_wkt(), west, north, *size, (rows, columns)).grid()


def map_ortho(
    data: Any, model: PlotModel, bands: Sequence[str] | None, device: str | None, chunks: Any
) -> xr.Dataset:
    from dask.base import tokenize
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import DataNode, Task, TaskRef

    spec, photo = model.spec, open_orthophoto(data, bands)
    if spec.simulated and not photo.simulated:
        raise CubeError(
            "The model was trained on simulated data, and would map a real orthophoto wrongly. "
            "Fit a model on real plots with fit_plots."
        )
    resampled = ResampledOrthophoto(photo, spec.bands, spec.size / spec.side, spec.white)
    check_brightness(photo, spec.brightness, "the model's imagery")
    check_plot_size(photo, spec.size)
    grid = map_grid(resampled, spec.side)
    cells = int(np.clip(_TILE_PIXELS / (resampled.ratios.max() * spec.side / 2), 4, _MOST_CELLS))
    shape = tile_shape(grid.shape, chunks, cells * PIXELS_A_CELL)
    token = f"{tokenize(photo.token(), model, shape)}-{tokenize(device)}"
    name, shared = f"{TILE_TASK}-{token}", f"xchm-ortho-{token}"
    tasks: dict[Any, Any] = {shared: DataNode(shared, (resampled, model))}
    axes = [spans(size, step) for size, step in zip(grid.shape, shape, strict=True)]
    for (i, rows), (j, columns) in product(*map(enumerate, axes)):
        tasks[name, i, j] = Task((name, i, j), _map_tile, TaskRef(shared), (rows, columns), device)
    sizes = tuple(tuple(span.stop - span.start for span in axis) for axis in axes)
    dtypes = dict.fromkeys(map(str, range(2 * len(spec.targets))), "float32") | {"flag": "uint8"}
    layers = pick_layers(HighLevelGraph.from_collections(name, tasks), name, sizes, dtypes, ())
    return describe_plots(layers, grid, model, photo.simulated)


@lru_cache(4)
def _predictor(model: PlotModel, device: str) -> Any:
    return model.predictor(device)


def _map_tile(
    shared: tuple[ResampledOrthophoto, PlotModel], window: Window, device: str | None
) -> np.ndarray:
    """Each target's estimate and variance, and the flag."""
    resampled, model = shared
    spec = model.spec
    corners = [range(s.start // PIXELS_A_CELL, (s.stop - 1) // PIXELS_A_CELL + 2) for s in window]

    def slide(chosen: object) -> tuple[np.ndarray, np.ndarray]:
        return _slide(resampled, model, _predictor(model, str(chosen)), *corners)

    if spec.method == "forest":
        nodes, seen = slide("cpu")
    else:
        from xchm.engines.devices import choose_device, with_fallback

        with assign_device(device) as name:
            nodes, seen = with_fallback(choose_device(name), slide, _has_estimates)
    inner = tuple(
        slice(s.start % PIXELS_A_CELL, s.start % PIXELS_A_CELL + s.stop - s.start) for s in window
    )
    values = np.where(seen[inner], _interpolate(nodes)[:, *inner], np.nan)
    layers = []
    for target, estimate in zip(spec.targets, values, strict=False):
        estimate = estimate.clip(0 if target.non_negative else None, target.ceiling)
        layers += [estimate, with_checksum(estimate, target.variance(estimate))]
    return np.array([*layers, values[-1] > 0.5], np.float32)


def _has_estimates(slid: tuple[np.ndarray, np.ndarray]) -> bool:
    """Each square that has imagery has a flag, and should have an estimate too."""
    nodes, _ = slid
    return bool(np.isfinite(nodes[:, np.isfinite(nodes[-1])]).all())


def _slide(
    resampled: ResampledOrthophoto, model: PlotModel, predictor: Any, rows: range, columns: range
) -> tuple[np.ndarray, np.ndarray]:
    """(target or flag, row, column) at these corners, and which map pixels between have imagery."""
    spec, half = model.spec, model.spec.side // 2
    nodes = np.full((len(spec.targets) + 1, len(rows), len(columns)), np.nan)
    low, high = np.array(spec.familiar).T
    probes = ((np.arange(PIXELS_A_CELL) + 0.5) * half / PIXELS_A_CELL).astype(int)
    seen, above = [], None
    for row in range(rows.start - 1, rows.stop):
        strip = resampled.read(
            (row * half, (columns.start - 1) * half), (half, (len(columns) + 1) * half)
        )
        cells = strip.reshape(len(strip), half, -1, half).transpose(2, 0, 1, 3)
        valid = np.isfinite(cells[:, 0])
        seen.append(np.hstack(list(valid[1:-1, probes][..., probes])))
        totals = np.column_stack([valid.sum((1, 2)), cells.sum((2, 3), where=valid[:, None])])
        below = totals, predictor.digest(cells)
        if above is not None:
            square = np.sum(_quarters(above[0], below[0]), 0)
            if (enough := square[:, 0] >= _LEAST_MAPPED * spec.side**2).any():
                estimates = predictor([part[enough] for part in _quarters(above[1], below[1])])
                colours = square[enough, 1:] / square[enough, :1]
                strange = ((colours < low) | (colours > high)).any(1)
                nodes[:, row - rows.start, enough] = [*estimates.T, strange]
        above = below
    return nodes, np.vstack(seen[1:-1])


def _quarters(above: np.ndarray, below: np.ndarray) -> list[np.ndarray]:
    return [above[:-1], above[1:], below[:-1], below[1:]]


def _interpolate(nodes: np.ndarray) -> np.ndarray:
    """Linearly, to the pixels between the corners, from those corners that have a value."""
    shares = (np.arange(PIXELS_A_CELL) + 0.5) / PIXELS_A_CELL
    both = np.array([np.nan_to_num(nodes), np.isfinite(nodes)])
    for _ in "yx":
        between = both[..., :-1, None] * (1 - shares) + both[..., 1:, None] * shares
        both = between.reshape(*both.shape[:-1], -1).swapaxes(-1, -2)
    return both[0] / np.where(both[1] > 0, both[1], np.nan)


def describe_plots(
    layers: Sequence[Any], grid: Grid, model: PlotModel, simulated: bool
) -> xr.Dataset:
    """``layers`` are each target's estimate and variance, and then the flag."""
    spec, several = model.spec, len(model.spec.targets) > 1
    about: dict[str, dict[str, Any]] = {}
    names = [target.name for target in spec.targets]
    attrs = _common_attrs(model, simulated) | {
        "title": f"{', '.join(names)} from {'a simulated' if simulated else 'a drone'} orthophoto",
        "references": "Kröber et al. 2023, doi:10.1109/IGARSS52108.2023.10281513",
        "targets" if several else "target": " ".join(names),
        "model_architecture": spec.method,
        "plot_size": spec.size,
    }
    for target in spec.targets:
        variance = f"{target.name}_variance" if several else "variance"
        about |= _target_attrs(target, variance, [variance, "unfamiliar"])
        label_options = {"target": target.name}
        record = ErrorRecord(target.calibration, target.correlation, spec.trained_on, label_options)
        for key, value in record.to_attrs().items():
            attrs[f"{target.name}.{key}" if several and key != FOOTPRINT else key] = value
    variables = _variables(("y", "x"), layers, about | {"unfamiliar": _FLAG})
    return xr.Dataset(variables, grid.coords(), without_plots(attrs) | origin_attrs(grid))
