"""Grids: where the pixels of a raster lie, and how large they are on the ground.

`Grid` holds the coordinates of an xarray object exactly. `Frame` describes a file or a search in a
few numbers. odc-geo's GeoBox is not used, because importing it also imports Dask and pyproj.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr

from xchm.core.windows import Window, window_shape
from xchm.errors import XchmError

if TYPE_CHECKING:
    from affine import Affine
    from pyproj import CRS, Transformer


Bounds = tuple[float, float, float, float]  # West, south, east and north.

MOST_STRETCH = 0.05  # A projection that changes lengths by no more than this counts as true.


@dataclass(frozen=True, eq=False)
class Grid:
    """Evenly spaced pixel centres, from west to east and from north to south."""

    crs: CRS | None
    x: np.ndarray
    y: np.ndarray
    pixel_width: float
    pixel_height: float

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.y), len(self.x)

    @property
    def transform(self) -> Affine:
        from affine import Affine

        west, _, _, north = self.bounds
        return Affine(self.pixel_width, 0, west, 0, -self.pixel_height, north)

    @property
    def bounds(self) -> Bounds:
        """Give the west, south, east and north edges."""
        dx, dy = self.pixel_width / 2, self.pixel_height / 2
        edges = self.x[0] - dx, self.y[-1] - dy, self.x[-1] + dx, self.y[0] + dy
        return float(edges[0]), float(edges[1]), float(edges[2]), float(edges[3])

    @property
    def corner(self) -> tuple[int, int]:
        """Give the row and column of the first pixel, counted from the origin of the CRS."""
        row, column = -self.y[0] / self.pixel_height, self.x[0] / self.pixel_width
        return int((row + 0.25) // 1), int((column + 0.25) // 1)

    def __getitem__(self, window: Window) -> Grid:
        rows, columns = window
        return Grid(self.crs, self.x[columns], self.y[rows], self.pixel_width, self.pixel_height)

    def padded(self, margin: int) -> Grid:
        """Give the grid with ``margin`` more pixels on each side."""
        x = self.x[0] + self.pixel_width * np.arange(-margin, len(self.x) + margin)
        y = self.y[0] - self.pixel_height * np.arange(-margin, len(self.y) + margin)
        return Grid(self.crs, x, y, self.pixel_width, self.pixel_height)

    def locate(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Give the fractional rows and columns of points, rounded so that edges are exact."""
        west, _, _, north = self.bounds
        rows, columns = (north - y) / self.pixel_height, (x - west) / self.pixel_width
        return np.round(rows, 6), np.round(columns, 6)

    def offset_of(self, other: Grid) -> tuple[int, int] | None:
        """Give the row and column where ``other`` starts, or None if the pixels don't line up."""
        west, south, east, north = other.bounds
        edges = np.array(self.locate(np.array([west, east]), np.array([north, south])))
        whole = np.rint(edges).astype(int)
        lined_up = np.abs(edges - whole).max() < 0.01 and tuple(np.diff(whole)[:, 0]) == other.shape
        return (int(whole[0, 0]), int(whole[1, 0])) if lined_up and self.crs == other.crs else None

    def matches(self, other: Grid) -> bool:
        """Say whether both grids have the same pixels."""
        return self.shape == other.shape and self.offset_of(other) == (0, 0)

    def coords(self, flips: dict[str, slice] | None = None) -> dict[str, xr.Variable]:
        """Give the CF coordinates, with the axes in ``flips`` reversed."""
        assert self.crs is not None
        flips = flips or {}
        coords, origin = {}, {}
        for axis, step in ("y", -self.pixel_height), ("x", self.pixel_width):
            centres = getattr(self, axis)[flips.get(axis, slice(None))]
            step = -step if axis in flips else step
            origin[axis] = centres[0] - step / 2, step
            attrs = {"standard_name": f"projection_{axis}_coordinate", "units": "m"}
            if self.crs.is_geographic:
                name, way = {"x": ("longitude", "east"), "y": ("latitude", "north")}[axis]
                attrs = {"standard_name": name, "units": f"degrees_{way}"}
            attrs["axis"] = axis.upper()
            coords[axis] = xr.Variable(axis, centres, attrs, {"_FillValue": None})
        terms = (*origin["x"], 0, origin["y"][0], 0, origin["y"][1])
        mapping = self.crs.to_cf() | {"GeoTransform": " ".join(str(float(t)) for t in terms)}
        mapping["spatial_ref"] = mapping["crs_wkt"]
        return coords | {"spatial_ref": xr.Variable((), np.int32(0), mapping)}

    def raster(
        self, values: Any, flips: dict[str, slice], name: str, attrs: dict[str, Any]
    ) -> xr.DataArray:
        """Make a DataArray from north-up values, with the axes in ``flips`` reversed."""
        values = values[tuple(flips.get(axis, slice(None)) for axis in "yx")]
        result = xr.DataArray(values, self.coords(flips), ("y", "x"), name, attrs)
        result.encoding["grid_mapping"] = "spatial_ref"
        return result


class Frame(NamedTuple):
    """A north-up grid in a few numbers, which is cheap to compare and to send to workers."""

    crs: str
    west: float
    north: float
    pixel_width: float
    pixel_height: float
    shape: tuple[int, int]

    @property
    def bounds(self) -> Bounds:
        height, width = self.shape[0] * self.pixel_height, self.shape[1] * self.pixel_width
        return self.west, self.north - height, self.west + width, self.north

    def cut(self, window: Window) -> Frame:
        west, north = self.centres(window[0].start - 0.5, window[1].start - 0.5)
        return self._replace(west=west, north=north, shape=window_shape(window))

    def centres(self, rows: Any, columns: Any) -> tuple[Any, Any]:
        """Give the x and y of the centres of these pixels."""
        x = self.west + (columns + 0.5) * self.pixel_width
        return x, self.north - (rows + 0.5) * self.pixel_height

    def locate(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Give the fractional rows and columns of points, counted from the north-west corner."""
        return (self.north - y) / self.pixel_height, (x - self.west) / self.pixel_width

    def extent(self, bounds: Bounds) -> tuple[int, int, int, int]:
        """Give the start and stop of the rows, then of the columns, that the bounds cover."""
        west, south, east, north = bounds
        rows, columns = self.locate(np.array([west, east]), np.array([north, south]))
        edges = np.floor(rows[0]), np.ceil(rows[1]), np.floor(columns[0]), np.ceil(columns[1])
        top, bottom, left, right = np.clip(edges, 0, np.repeat(self.shape, 2)).astype(int).tolist()
        return top, bottom, left, right

    def refined(self, factor: int) -> Frame:
        """Give the same area with pixels that are ``factor`` times smaller on each side."""
        width, height = self.pixel_width / factor, self.pixel_height / factor
        shape = self.shape[0] * factor, self.shape[1] * factor
        return self._replace(pixel_width=width, pixel_height=height, shape=shape)

    def grid(self) -> Grid:
        from pyproj import CRS

        x, y = self.centres(np.arange(self.shape[0]), np.arange(self.shape[1]))
        return Grid(CRS(self.crs), x, y, self.pixel_width, self.pixel_height)


@lru_cache(64)
def transformer(source: str, target: str) -> Transformer:
    """Give a transformer between two CRSs, which takes x or longitude first."""
    from pyproj import Transformer

    return Transformer.from_crs(source, target, always_xy=True)


def stretch(crs: Any, x: Any, y: Any) -> Any:
    """Give the length on the map of one metre on the ground, at these points."""
    from pyproj import Proj

    projection = Proj(crs)
    return np.sqrt(np.abs(projection.get_factors(*projection(x, y, inverse=True)).areal_scale))


def pixel_metres(grid: Grid) -> np.ndarray:
    """Give the height and the width of the pixels of each row, in metres.

    A projection that stretches by no more than `MOST_STRETCH` is taken as true.
    """
    crs, x = grid.crs, np.full(len(grid.y), grid.x.mean())
    assert crs is not None
    unit = crs.axis_info[0].unit_conversion_factor
    stretched = abs(stretch(crs, x[0], grid.y.mean()) - 1) if crs.is_projected else 0
    if not (crs.is_geographic or MOST_STRETCH < stretched < np.inf):
        return np.outer([grid.pixel_height, grid.pixel_width], np.full(len(x), unit))
    geod, degrees = crs.get_geod(), transformer(crs.to_2d().to_wkt(), "EPSG:4326").transform
    assert geod is not None
    halves = (0, grid.pixel_height / 2), (grid.pixel_width / 2, 0)
    ends = ((*degrees(x - dx, grid.y - dy), *degrees(x + dx, grid.y + dy)) for dx, dy in halves)
    return np.array([geod.inv(*pair)[2] for pair in ends])


def check_convertible(given: Any, grid_crs: Any) -> None:
    """Refuse to convert positions from or into a local CRS, which has no place on Earth."""
    if grid_crs.is_engineering:
        raise XchmError(
            f"The image has a local CRS ({grid_crs.name}), so positions in {given.name} can't be "
            "found in it. Export the image with its true CRS, or give the positions in the image's "
            "own coordinates and pass its CRS as crs=."
        )
    if given.is_engineering:
        raise XchmError(
            f"The positions have a local CRS ({given.name}), so their place on Earth is unknown. "
            "Set their true CRS."
        )
