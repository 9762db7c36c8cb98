"""Labels from points: vector files, spreadsheets and GEDI granules."""

import geopandas as gpd
import h5py
import numpy as np
import pandas as pd
import pytest
from pyproj import Transformer

import xchm
from tests.helpers import NORTH, WEST, raster
from xchm import LabelError

LIKE = raster(np.zeros((20, 20)))
X, Y = WEST + np.array([15.0, 52, 58, 195]), NORTH - np.array([5.0, 31, 39, 125])
LON, LAT = Transformer.from_crs(32633, 4326, always_xy=True).transform(X, Y)
TABLE = pd.DataFrame({"plot": list("abcd"), "lon": LON, "lat": LAT, "height": [1.5, 10, 20, 33.25]})
EXPECTED = {(0, 1): 1.5, (3, 5): 15.0, (12, 19): 33.25}


def labels(reference, **keywords):
    values = xchm.rasterize(LIKE, reference, **keywords).values
    return {
        tuple(at.tolist()): round(float(values[*at]), 3) for at in np.argwhere(values == values)
    }


def with_shapes(table=TABLE):
    shapes = gpd.points_from_xy(table.lon, table.lat, crs=4326)
    return gpd.GeoDataFrame(table.drop(columns=["lon", "lat"]), geometry=shapes)


@pytest.mark.parametrize("suffix", ["gpkg", "geojson", "shp"])
def test_vector_files_in_any_crs(tmp_path, suffix):
    with_shapes().to_crs(3035).to_file(path := tmp_path / f"plöts 1.{suffix}")
    assert labels(path) == EXPECTED


def test_open_tables_and_the_aggregate():
    assert labels(TABLE) == labels(with_shapes()) == EXPECTED
    assert labels(TABLE.assign(lon=X, lat=Y).rename(columns={"lon": "X", "lat": "Y"})) == EXPECTED
    assert labels(TABLE, aggregate="max")[3, 5] == 20
    assert labels(TABLE.assign(cover=[1, 2, 4, 5]), target="cover")[3, 5] == 3


@pytest.mark.parametrize(
    ("before", "options", "after"),
    [
        ("", {}, ""),
        ("", {"sep": ";", "decimal": ",", "encoding": "cp1252", "lineterminator": "\r\n"}, ""),
        ("", {"sep": "\t", "encoding": "utf-16"}, ""),
        ("", {"decimal": ",", "encoding": "utf-8-sig"}, ""),
        ("Höhen, 2023\n\n", {}, ",,,\n\nTotal,,,64.75\n"),
        ("sep=;\n", {"sep": ";"}, "e;15.0001;45.1534;NA\n"),
    ],
)
def test_text_as_people_save_it(tmp_path, before, options, after):
    options, path = dict(options), tmp_path / "plots.CSV"
    encoding, names = (
        options.pop("encoding", "utf-8"),
        ["Fläche", " Longitude", "LAT", "Height (m)"],
    )
    path.write_bytes(
        (before + TABLE.to_csv(index=False, header=names, **options) + after).encode(encoding)
    )
    assert labels(path) == EXPECTED


def test_excel_with_notes_a_title_and_feet(tmp_path):
    feet = TABLE.assign(height=TABLE.height / 0.3048).rename(columns={"height": "Height [ft]"})
    with pd.ExcelWriter(path := tmp_path / "plots.xlsx") as book:
        pd.DataFrame({"notes": ["Spring"]}).to_excel(book, sheet_name="About")
        feet.to_excel(book, sheet_name="Plots", startrow=3, startcol=1)
    assert labels(path) == EXPECTED


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.rename(columns={"lon": "lat", "lat": "lon"}), "swapped"),
        (TABLE.drop(columns="lat"), "no position"),
        (TABLE.rename(columns={"height": "a"}).assign(b=1.0), r"'a', 'b'\].*column="),
        (TABLE.assign(height=["1", "tall", "2", "3"]), "'tall' under 'height'"),
        (TABLE.assign(height=["1,250", "2", "2", "3"]), "'1,250'.*thousands"),
        (TABLE.assign(height=TABLE.height * 100), "implausible"),
        (TABLE[:0], "no rows"),
        (with_shapes().to_crs(32633).buffer(5).to_frame("geometry").assign(height=1), "centroid"),
    ],
)
def test_doubtful_tables_name_the_cause(table, message):
    with pytest.raises(LabelError, match=message):
        labels(table)


@pytest.fixture
def granule(tmp_path):
    """Simulated shots in a row of pixels: 0 is good, 1 to 3 are bad, 4 is by day, 5 is weak."""
    lon, lat = Transformer.from_crs(32633, 4326, always_xy=True).transform(
        WEST + 5 + 10 * np.arange(6), np.full(6, NORTH - 5)
    )
    fields = {
        "lon_lowestmode": lon,
        "lat_lowestmode": lat,
        "rh": np.arange(101) / 10 + np.arange(6)[:, None],
        "quality_flag": [1, 0, 1, 1, 1, 1],
        "degrade_flag": [0, 0, 30, 0, 0, 0],
        "sensitivity": [0.95, 0.95, 0.95, 0.8, 0.95, 0.95],
        "solar_elevation": [-9, -9, -9, -9, 20, -9],
        "beam": [5, 5, 5, 5, 5, 1],
    }
    with h5py.File(tmp_path / "GEDI02_A.h5", "w") as file:
        for beam, shots in ("BEAM0101", slice(5)), ("BEAM0001", slice(5, 6)):
            for name, values in fields.items():
                file[f"{beam}/{name}"] = np.asarray(values)[shots]
    return tmp_path / "GEDI02_A.h5", pd.DataFrame({**fields, "rh": fields["rh"][:, 98]})


def test_gedi_shots_are_filtered(granule):
    path, table = granule
    for form in path, path.parent, table.rename(columns={"rh": "rh98"}):
        assert labels(form) == {(0, 0): 9.8, (0, 4): 13.8, (0, 5): 14.8}
        assert labels(form, night=True, power_beams=True, sensitivity=0.5) == {
            (0, 0): 9.8,
            (0, 3): 12.8,
        }
    assert labels(path, rh=50)[0, 0] == 5
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(LabelError, match="whole GEDI02_A granule"):
        labels(path)
