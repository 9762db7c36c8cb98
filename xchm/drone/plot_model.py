"""A model of field plots in drone imagery, and its lazy map of an orthophoto.

A square of a plot's size slides by half its side, and the estimates are interpolated.
The squares are centred on the corners of cells half a plot wide, counted from the orthophoto's
corner. A tile is read one row of cells at a time.
"""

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
from xchm.drone import orthophoto
from xchm.drone.orthophoto import ResampledOrthophoto
from xchm.errors import CubeError, ModelError
from xchm.mapping.attributes import build_map, map_variables, with_checksum
from xchm.mapping.graph import tile_shape, tiled_arrays
from xchm.mapping.scheduling import assign_device
from xchm.model.model import Model
from xchm.model.spec import SPLIT, PlotSpec
from xchm.networks.registry import MISFIT

if TYPE_CHECKING:
    from xchm.drone.methods import PlotPredictor


_LEAST_MAPPED = 0.45  # Of a square. One on a straight edge shows half.
PIXELS_PER_CELL = 4
_TILE_PIXELS, _MOST_CELLS = 3100, 64  # A tile's side in the orthophoto's pixels, and in cells.


@dataclass(frozen=True, eq=False, repr=False)
class PlotModel(Model):
    """What ``fit_plots`` gives. Its ``scores`` are by split and target."""

    spec: PlotSpec  # type: ignore[assignment]

    def map_orthophoto(
        self, data: Any, bands: Sequence[str] | None, device: str | None, chunks: Any
    ) -> xr.Dataset:
        """Check the orthophoto and build its lazy map, for ``predict``."""
        from dask.base import tokenize
        from dask.task_spec import DataNode, TaskRef

        spec, photo = self.spec, orthophoto.open_orthophoto(data, bands)
        if spec.simulated and not photo.simulated:
            raise CubeError(
                "The model was trained on simulated data, and would map a real orthophoto wrongly. "
                "Fit a model on real plots with fit_plots."
            )
        resampled = ResampledOrthophoto(photo, spec.bands, spec.size / spec.side, spec.white)
        orthophoto.check_brightness(photo, spec.brightness, "the model's imagery")
        orthophoto.check_plot_size(photo, spec.size)
        grid, cell_side = map_grid(resampled, spec.side), resampled.ratios.max() * spec.side / 2
        cells = int(np.clip(_TILE_PIXELS / cell_side, 4, _MOST_CELLS))
        shape = tile_shape(grid.shape, chunks, cells * PIXELS_PER_CELL)
        names = tokenize(photo.token(), self, shape), tokenize(device)
        key = f"xchm-ortho-{'-'.join(names)}"
        axes = list(map(spans, grid.shape, shape, strict=True))
        calls: Any = {
            (i, j): (TaskRef(key), (rows, columns), device)
            for (i, rows), (j, columns) in product(*map(enumerate, axes))
        }
        variables = map_variables(spec.targets, ["variance"], ["unfamiliar"])
        dtypes = {name: variable.dtype for name, variable in variables.items()}
        graph = {key: DataNode(key, (resampled, self))}
        layers = tiled_arrays(names, _map_tile, calls, axes, dtypes, graph)
        attrs = {
            "references": "Kröber et al. 2023, doi:10.1109/IGARSS52108.2023.10281513",
            "model_architecture": spec.method,
            "inputs": "orthophoto",
            "plot_size": spec.size,
        }
        simulated = photo.simulated
        source = "a simulated orthophoto" if simulated else "a drone orthophoto"
        return build_map(layers, variables, self, grid, attrs, source=source, simulated=simulated)

    def predictor(self, device: str = "cpu") -> PlotPredictor:
        spec = self.spec
        if spec.method == "forest":
            from xchm.drone.features import FeatureExtractor
            from xchm.drone.forest import ForestPredictor

            features = FeatureExtractor(spec.bands, spec.side, spec.levels)
            return ForestPredictor(features, self.weights, len(spec.targets))
        from xchm.drone.regressors import Regressor
        from xchm.engines.devices import choose_device

        sizes = len(spec.bands), len(spec.targets)
        return Regressor.from_weights(spec.method, *sizes, self.weights).to(choose_device(device))

    def check(self) -> None:
        """Refuse weights that can't predict a plain tile."""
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
            self._title(f"{spec.method} for plots of {spec.size:g} m"),
            f"  input: {' '.join(spec.bands)} at {spec.size / spec.side:.3g} m or finer",
        ]
        for target, s in zip(spec.targets, spec.scores.values(), strict=False):
            lines.append(
                f"  {target.label}, {SPLIT}: MAE {s['mae']:.3g}, RMSE {s['rmse']:.3g}, r "
                f"{s['r']:.2f}, 90% intervals cover {s['coverage_90']:.0%} ({s['plots']:.0f} plots)"
            )
        return "\n".join(lines)


def map_grid(resampled: ResampledOrthophoto, side: int) -> Grid:
    grid, steps = resampled.source.grid, resampled.ratios * side / 2 / PIXELS_PER_CELL
    rows, columns = np.maximum(np.rint(grid.shape / steps), 1).astype(int).tolist()
    west, _, _, north = grid.bounds
    assert grid.crs is not None
    size = grid.pixel_width * steps[1], grid.pixel_height * steps[0]
    return Frame(grid.crs.to_wkt(), west, north, *size, (rows, columns)).grid()


@lru_cache(4)
def _predictor(model: PlotModel, device: str) -> Any:
    return model.predictor(device)


def _map_tile(
    shared: tuple[ResampledOrthophoto, PlotModel], window: Window, device: str | None
) -> list[np.ndarray]:
    """Give each target's estimate and variance, and then ``unfamiliar``."""
    resampled, model = shared
    spec, step = model.spec, PIXELS_PER_CELL
    corners = [range(s.start // step, (s.stop - 1) // step + 2) for s in window]

    def slide(chosen: object) -> tuple[np.ndarray, np.ndarray]:
        return _slide(resampled, model, _predictor(model, str(chosen)), *corners)

    if spec.method == "forest":
        nodes, seen = slide("cpu")
    else:
        from xchm.engines.devices import choose_device, with_fallback

        with assign_device(device) as name:
            nodes, seen = with_fallback(choose_device(name), slide, _has_estimates)
    inner = tuple(slice(s.start % step, s.start % step + s.stop - s.start) for s in window)
    *estimates, flags = np.where(seen[inner], _interpolate(nodes)[:, *inner], np.nan)
    layers = []
    for target, estimate in zip(spec.targets, estimates, strict=True):
        estimate = target.bounded(estimate)
        layers += [estimate, with_checksum(estimate, target.variance(estimate))]
    return [*layers, flags > 0.5]


def _has_estimates(slid: tuple[np.ndarray, np.ndarray]) -> bool:
    """Say whether each square that has imagery, and so a flag, has an estimate too."""
    nodes, _ = slid
    return bool(np.isfinite(nodes[:, np.isfinite(nodes[-1])]).all())


def _slide(
    resampled: ResampledOrthophoto, model: PlotModel, predictor: Any, rows: range, columns: range
) -> tuple[np.ndarray, np.ndarray]:
    """Predict (target or flag, row, column) at these corners, and say where there is imagery."""
    spec, half = model.spec, model.spec.side // 2
    nodes = np.full((len(spec.targets) + 1, len(rows), len(columns)), np.nan)
    low, high = np.array(spec.familiar).T
    probes = ((np.arange(PIXELS_PER_CELL) + 0.5) * half / PIXELS_PER_CELL).astype(int)
    seen, above = [], None
    for row in range(rows.start - 1, rows.stop):
        corner = row * half, (columns.start - 1) * half
        strip = resampled.read(corner, (half, (len(columns) + 1) * half))
        cells = strip.reshape(len(strip), half, -1, half).transpose(2, 0, 1, 3)
        valid = np.isfinite(cells[:, 0])
        seen.append(np.hstack(list(valid[1:-1, probes][..., probes])))
        totals = np.column_stack([valid.sum((1, 2)), cells.sum((2, 3), where=valid[:, None])])
        below = totals, predictor.encode_quarters(cells)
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
    """Interpolate linearly to the pixels between the corners, from those that have a value."""
    shares = (np.arange(PIXELS_PER_CELL) + 0.5) / PIXELS_PER_CELL
    both = np.array([np.nan_to_num(nodes), np.isfinite(nodes)])
    for _ in "yx":
        between = both[..., :-1, None] * (1 - shares) + both[..., 1:, None] * shares
        both = between.reshape(*both.shape[:-1], -1).swapaxes(-1, -2)
    return both[0] / np.where(both[1] > 0, both[1], np.nan)
