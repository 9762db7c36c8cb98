"""The identity of the imagery decides whether an unfinished map may resume."""

import sys
from contextlib import ExitStack
from dataclasses import fields, replace
from types import FunctionType

import geopandas
import numpy as np
import pytest
import shapely

import xchm
from tests.catalogues import write_season
from tests.helpers import NORTH, WEST, raw_cube
from xchm.imagery.cube import inspect_cube
from xchm.imagery.readers import TileReader

VALUES = np.random.default_rng(0).integers(1200, 1600, (2, 8, 8)).astype(np.uint16)
BANDS, RANKING = ["B04", "B08"], [[(0,)], [(1,)]]


def identity(cube, bands=BANDS, ranking=RANKING):
    return TileReader(cube, bands, [ranking]).identity


def raw(values=VALUES):
    return raw_cube(values, bands=BANDS)


def searched(items, **options):
    return identity(inspect_cube(xchm.open_stac(items, **options)))


def area(side):
    corners = [(WEST, NORTH), (WEST + 200, NORTH), (WEST + side, NORTH - 200)]
    return geopandas.GeoSeries([shapely.Polygon(corners)], crs=32633)


def test_renaming_our_classes_and_functions_changes_no_identity(archive, monkeypatch):
    def identities():
        return [
            identity(inspect_cube(raw(), offset=0)),
            identity(inspect_cube(raw().chunk(x=4), offset=0)),
            identity(inspect_cube(raw().chunk(x=4).chm.prepare(offset=1000))),
            identity(inspect_cube(xchm.open_stac(archive.items).isel(x=slice(9)))),
            searched(archive.items, geometry=area(0)),
        ]

    before = identities()
    with ExitStack() as undo:
        for name, module in list(sys.modules.items()):
            if name.startswith(("xchm.imagery", "xchm.core")):
                for key, value in list(vars(module).items()):
                    if isinstance(value, type | FunctionType) and value.__module__ == name:
                        monkeypatch.setattr(module, f"{key}_renamed", value, raising=False)
                        undo.callback(setattr, value, "__qualname__", value.__qualname__)
                        value.__qualname__ = f"{key}_renamed"
        assert identities() == before


def test_whatever_changes_the_pixels_of_a_cube_changes_its_identity():
    cube, data = inspect_cube(raw(), offset=0), raw()
    changes = {"gain": 10_000, "undo": np.ones(2), "offset": np.array([0, 1000.0])}
    changes |= {"nodata": {"B04": 7}, "zero_is_valid": True}
    assert changes.keys() == {field.name for field in fields(cube.radiometry)}
    others = [
        replace(cube, radiometry=replace(cube.radiometry, **{k: v})) for k, v in changes.items()
    ]
    later = data.assign_coords(time=data.time + np.timedelta64(1, "D"))
    for other in raw(VALUES + 1), later, data.assign_coords(x=data.x + 10):
        others.append(inspect_cube(other, offset=0))
    found = [identity(cube), *map(identity, others)]
    found += [identity(cube, BANDS[::-1]), identity(cube, ranking=[[(0,), (1,)]])]
    assert len(set(found)) == len(found)
    assert identity(inspect_cube(raw(VALUES.copy()), offset=0)) == found[0]


def test_the_identity_of_a_prepared_dask_cube_follows_its_values_and_offset():
    found = {
        identity(inspect_cube(raw(values).chunk(x=4).chm.prepare(offset=offset)))
        for values in (VALUES, VALUES + 1)
        for offset in (0, 1000)
    }
    assert len(found) == 4


@pytest.mark.filterwarnings("ignore::xchm.XchmWarning")
def test_the_identity_of_a_search_follows_its_files_and_grid_but_not_skipped_items(tmp_path):
    items = write_season(tmp_path, (24, 24), 2, BANDS)
    found = [searched(items), searched(items, resolution=20)]
    assert searched(items, skip="day1") == found[0]
    found += [searched(items, geometry=area(side)) for side in (0, 100)]
    items[0]["properties"]["s2:processing_baseline"] = "05.00"
    found.append(searched(items))
    with (tmp_path / "day0/B04.tif").open("ab") as file:
        file.write(b"more")
    found.append(searched(items))
    assert len(set(found)) == len(found)
