"""Tables as field crews and other tools write them."""

import io
import json
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Transformer

import xchm
from tests.helpers import NORTH, WEST, made_map, raster
from tests.reference.test_points import with_shapes
from xchm import LabelError, XchmWarning
from xchm.drone.field_plots import read_plots
from xchm.reference.columns import decimal_degrees

pytestmark = pytest.mark.filterwarnings("error::xchm.XchmWarning")

# The centres of every other pixel in the top row.
X, Y = WEST + 5 + 20 * np.arange(4), np.full(4, NORTH - 5)
LON, LAT = Transformer.from_crs(32633, 4326, always_xy=True).transform(X, Y)
HEIGHTS, NAN = np.array([11.0, 12, 13, 14]), np.nan
FEET = HEIGHTS / 0.3048


def labels(reference, like=None, **keywords):
    like = raster(np.zeros((8, 8))) if like is None else like
    return xchm.rasterize(like, reference, **keywords).values[0, ::2]


@pytest.fixture
def check(tmp_path):
    """Compare the labels of these columns, in a DataFrame, a CSV file and a workbook."""

    def check(columns, expected, **keywords):
        table = pd.DataFrame({"x": X, "y": Y} | columns).dropna(axis=1, how="all")
        table.to_csv(tmp_path / "a.csv", index=False)
        table.to_excel(tmp_path / "a.xlsx", index=False)
        for form in table, tmp_path / "a.csv", tmp_path / "a.xlsx":
            if isinstance(expected, str):
                with pytest.raises(LabelError, match=expected):
                    labels(form, **keywords)
            else:
                np.testing.assert_allclose(labels(form, **keywords), expected, rtol=1e-4)

    return check


@pytest.mark.parametrize(
    "columns",
    [
        {"PLT_CN": 7, "SPCD": 131, "DIA": 9.1, "HT": FEET, "ACTUALHT": FEET},
        {"Height in feet": FEET},
        {"heightft": FEET},
        {"height\uff08cm\uff09": 100 * HEIGHTS},
        {"height": [FEET[0], 12, 1300, FEET[3]], "height_unit": ["ft", "m", "cm", "feet"]},
        {"height": FEET, "units": "ft"},
        {"height": HEIGHTS, "unit": ["north", "north", "south", "south"]},
        {"height": ["11 m", "12,0m", 13, "14 metres"]},
        {"height": ["11 m", f"{FEET[1]:.4f}'", "42' 7.811\"", "1400 cm"]},
        {"height (ft)": [FEET[0], "12 m", FEET[2], FEET[3]]},
        {"Oberhöhe": HEIGHTS, "Alter": 60},
        {"GPS height": 95, "tree_ht_avg_height": HEIGHTS},
        {"value": HEIGHTS},
    ],
)
@pytest.mark.parametrize("target", ["height", "canopy_height"])
def test_heights_come_in_metres(check, columns, target):
    check(columns, HEIGHTS, target=target)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"age": [40, 45, 30, 20]}, "age.*column="),
        ({"ellipsoidal height": HEIGHTS}, "column="),
        ({"height": FEET, "dbh_in": 9.0}, "may be in feet.*dbh_in"),
        ({"height": 2 * FEET}, "may be in feet"),
        ({"height": ["36 ft", 39, 42, 45]}, "without the units"),
        ({"height": ["11 m", "12 dead", 13, 14]}, "no number"),
        ({"height": HEIGHTS + 400.5}, "implausible"),
    ],
)
@pytest.mark.parametrize("target", ["height", "canopy_height"])
def test_doubtful_heights_are_refused(check, columns, message, target):
    check(columns, message, target=target)


def test_the_user_settles_what_is_doubtful(check):
    check({"height": FEET, "dbh_in": 9.0}, HEIGHTS, units="ft")
    check({"height": ["11 m", *FEET[1:]]}, HEIGHTS, units="ft")
    check({"age": HEIGHTS}, HEIGHTS, column="age")
    check({"AGB": ["11 t/ha", "12 t/ha", 13, 14]}, HEIGHTS, target="biomass")
    check({"AGB": ["11 t/ha", "12 kg/m2", 13, 14]}, "units", target="biomass")


def test_a_second_header_row_gives_the_units(check):
    check({"x": ["m", *X], "y": ["m", *Y], "height": ["[ft]", *FEET]}, HEIGHTS)


@pytest.mark.parametrize("code", [-99, -9, -1, 999, 9999])
@pytest.mark.parametrize("target", ["height", "biomass"])
def test_codes_for_missing_values_are_no_labels(check, code, target):
    with pytest.warns(XchmWarning, match=f"holds {code},"):
        check({target: [11, code, 13, 14]}, [11, NAN, 13, 14], target=target)


def test_a_target_with_a_sign_keeps_its_negative_values(check):
    check({"growth": [-9, -1, 2.5, -99]}, [-9, -1, 2.5, -99], target="growth")


@pytest.mark.parametrize("zones", [[33, 34, 33, 32], ["33T", "34T", "33 N", "32T"]])
def test_plots_in_other_utm_zones_stay_off_the_cube(check, zones):
    check({"zone": zones, "height": HEIGHTS}, [11, NAN, 13, NAN])


def test_each_row_is_placed_by_its_own_zone_or_code(check):
    x, y = Transformer.from_crs(32633, 32632).transform(X, Y)
    place = {"x": [*X[:2], *x[2:]], "y": [*Y[:2], *y[2:]], "height": HEIGHTS}
    check(place | {"UTM zone": [33, 33, 32, 32]}, HEIGHTS)
    check(place | {"EPSG": [32633, 32633, 32632, 32632]}, HEIGHTS)
    check({"zone": [1, 2, 3, 4], "height": HEIGHTS}, HEIGHTS)
    check({"zone": [1, 2, 33, 40], "height": HEIGHTS}, "utm_zone")


@pytest.mark.parametrize("separator", ";,")
def test_points_that_may_separate_thousands_are_refused(tmp_path, separator):
    def read(values, target):
        table = pd.DataFrame({"x": X, "y": Y, target: values})
        table.to_csv(tmp_path / "a.csv", sep=separator, index=False)
        return labels(tmp_path / "a.csv", target=target).round(2).tolist()

    with pytest.raises(LabelError, match=r"'1\.250'.*thousands"):
        read(["1.250", "980", "12.400", "7"], "biomass")
    assert read(["1.250", "980", "12.5", "7"], "biomass") == [1.25, 980, 12.5, 7]
    assert read(["1.250", "9", "12.500", "7"], "height") == [1.25, 9, 12.5, 7]


def test_rows_without_a_position(check):
    place = {"x": [X[0], None, *X[1:]], "y": [Y[0], None, *Y[1:]], "height": [10, 12, 12, 13, 14]}
    check(place | {"plot": list("aabcd")}, HEIGHTS)
    check(place | {"plot": ["a", None, *"bcd"]}, "merged cells")
    with pytest.warns(XchmWarning, match="a value but no position"):
        check(place, [10, 12, 13, 14])


FORMS = [
    "{side}{d} {m:.6f}",
    "{d}° {m:.6f}' {side}",
    "{d}°{whole}'{s:.4f}\"{side}",
    "{sign}{d}:{whole:02}:{s:07.4f}",
    "{sign}{d} {whole} {s:.4f}",
    "{d}d{whole}m{s:.4f}s {side}",
    "{angle:.8f}° {side}",
]


def written(form, angle, sides):
    d, m = divmod(60 * abs(angle), 60)
    parts = {"d": int(d), "m": m, "whole": int(m), "s": 60 * (m % 1), "angle": abs(angle)}
    return form.format(side=sides[int(angle < 0)], sign="-" * int(angle < 0), **parts)


@given(st.floats(-179, 179), st.sampled_from(FORMS), st.sampled_from(".,"))
def test_any_angle_is_read_back(angle, form, mark):
    cell = written(form, angle, "EW").replace(".", mark)
    assert decimal_degrees(pd.Series([cell]), "EW", True)[0] == pytest.approx(angle, abs=1e-7)


def test_positions_in_degrees_and_minutes(check):
    lon = [written(form, a, "EW") for form, a in zip(FORMS, LON, strict=False)]
    lat = [written(form, a, "NS") for form, a in zip(FORMS, LAT, strict=False)]
    rest = {"x": None, "y": None, "height": HEIGHTS}
    check(rest | {"lon": lon, "lat": lat}, HEIGHTS)
    check(rest | {"lon": lat, "lat": lon}, "no such angle")
    check({"x": [f"{x:,}".replace(",", " ") for x in X], "height": HEIGHTS}, HEIGHTS)


FLAGS = {"quality_flag": [1, 0, 1, 1], "sensitivity": [0.97, 0.97, 0.5, 0.97]}
PROFILES = np.outer(HEIGHTS, np.arange(101) / 98)


@pytest.mark.parametrize(
    "columns",
    [
        *({name: HEIGHTS} | FLAGS for name in ("rh_p98", "rh[98]", "RH098", "relative_height_98")),
        {f"rh_{i + 1}": PROFILES[:, i] for i in range(101)} | FLAGS,
        {f"rh{i}": PROFILES[:, i] for i in range(101)} | FLAGS,
        {"rh": PROFILES.tolist()} | FLAGS,
        {"height": HEIGHTS, "shot_number": 1} | FLAGS,
        {"rh98": HEIGHTS, "quality_fl": [True, False, True, True], "degrade_fl": [0, 0, 3, 0]},
        {"rh98": HEIGHTS, "l2_quality_flag": [1, 0, 1, 1], "geolocation/degrade": [0, 0, 3, 0]},
    ],
)
def test_gedi_tables_of_other_exporters_are_filtered(check, columns):
    check(columns, [11, NAN, NAN, 14])


def test_gedis_biomass_takes_its_own_flag_and_other_tables_take_none(check):
    flags = {"l2_quality_flag": 1, "l4_quality_flag": [1, 0, 1, 1], "shot_number": 1}
    check({"agbd": HEIGHTS} | flags, [11, NAN, 13, 14], target="biomass")
    check({"height": HEIGHTS, "quality": [1, 2, 3, 2]}, HEIGHTS)


def test_a_stray_cell_costs_little_memory(tmp_path):
    book = openpyxl.Workbook()
    for row in [["x", "y", "height"], *np.column_stack([X, Y, HEIGHTS]).tolist()]:
        book.active.append(row)
    book.active["CV99999"] = "note"
    book.save(tmp_path / "a.xlsx")
    labels(pd.DataFrame({"x": X, "y": Y, "height": 1}))  # Imports don't count.
    tracemalloc.start()
    found, (_, peak) = labels(tmp_path / "a.xlsx"), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(found, HEIGHTS)
    assert peak < 10e6


def test_a_stray_cell_in_an_ods_file_is_named(tmp_path):
    content = (
        '<t:table xmlns:t="urn:oasis:names:tc:opendocument:xmlns:table:1.0">'
        '<t:table-row t:number-rows-repeated="999998"/><t:table-row>'
        '<t:table-cell t:number-columns-repeated="99"/><t:table-cell><p>a</p></t:table-cell>'
        "</t:table-row></t:table>"
    )
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as file:
        file.writestr("content.xml", content)
    with pytest.raises(LabelError, match="row 999,999 and column 100"):
        labels(tmp_path / "a.ods")


def kml(folders):
    """Each folder holds shapes in degrees, with their heights."""

    def mark(shape, height):
        points = " ".join(f"{x},{y},0" for x, y in shapely.get_coordinates(shape))
        body = f"<coordinates>{points}</coordinates>"
        if shape.area:
            body = f"<outerBoundaryIs><LinearRing>{body}</LinearRing></outerBoundaryIs>"
        data = f'<ExtendedData><Data name="height"><value>{height}</value></Data></ExtendedData>'
        return f"<Placemark>{data}<{shape.geom_type}>{body}</{shape.geom_type}></Placemark>"

    parts = (f"<Folder><name>a</name>{''.join(mark(*m) for m in f)}</Folder>" for f in folders)
    body = f"<Document><Folder><name>All</name>{''.join(parts)}</Folder></Document>"
    return f'<kml xmlns="http://www.opengis.net/kml/2.2">{body}</kml>'


def zipped(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def test_points_in_parquet_kml_and_nested_zip_files(tmp_path):
    table = pd.DataFrame({"lon": LON, "lat": LAT, "height": HEIGHTS})
    shapes = with_shapes(table)
    table.to_parquet(tmp_path / "plain.parquet")
    shapes.to_crs(3035).to_parquet(tmp_path / "geo.parquet")
    marks = list(zip(shapes.geometry, HEIGHTS, strict=True))
    (tmp_path / "a.kml").write_text(text := kml([marks[:1], marks[1:]]))
    zipped(tmp_path / "a.kmz", {"doc.kml": text})
    zipped(tmp_path / "csv.zip", {"2023/a.csv": table.to_csv(), "__MACOSX/2023/._a.csv": "?"})
    table.to_excel(book := io.BytesIO())
    zipped(tmp_path / "xlsx.zip", {"2023/a.xlsx": book.getvalue()})
    paths = list(tmp_path.iterdir())
    shapes.to_file(tmp_path / "plots.shp")
    parts = {f"a/b/{path.name}": path.read_bytes() for path in tmp_path.glob("plots.*")}
    for path in *paths, zipped(tmp_path / "shp.zip", parts):
        np.testing.assert_allclose(labels(path), HEIGHTS, err_msg=path.name)


def test_stands_in_each_format(tmp_path):
    out = made_map(np.tile(HEIGHTS.repeat(2), (8, 1)), 1)
    points = with_shapes(pd.DataFrame({"lon": LON, "lat": LAT})).to_crs(32633)
    stands = points.buffer(3).to_frame("geometry")
    stands.to_parquet(tmp_path / "a.parquet")
    marks = [(shape, 0) for shape in stands.to_crs(4326).geometry]
    zipped(tmp_path / "a.kmz", {"doc.kml": kml([marks[:3], marks[3:]])})
    content = json.loads(stands.to_crs(3035).to_json())
    for form in content, tmp_path / "a.parquet", tmp_path / "a.kmz":
        np.testing.assert_allclose(out.chm.zonal(form)["mean"], HEIGHTS, rtol=1e-5)
    del content["features"][1]["type"]
    (tmp_path / "a.geojson").write_text(json.dumps(content))
    with pytest.raises(xchm.XchmError, match="4 features, but only 3"):
        out.chm.zonal(tmp_path / "a.geojson")


def test_a_drones_plots_keep_their_units_and_lose_only_their_total():
    table = pd.DataFrame({"plot": list("abcd"), "x": X, "y": Y, "canopy_height (cm)": HEIGHTS})
    table.loc[4] = None, None, None, HEIGHTS.sum()
    with pytest.warns(XchmWarning, match="totals"):
        plots = read_plots(table, "canopy_height")
    assert plots.units == {"canopy_height": "cm"}
    np.testing.assert_array_equal(plots.values["canopy_height"], HEIGHTS)
    with pytest.raises(LabelError, match="No position is given for plot e"):
        read_plots(table.assign(plot=list("abcde")), "canopy_height")
