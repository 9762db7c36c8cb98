"""Change, yearly summaries, and the flag for unfamiliar imagery."""

import geopandas as gpd
import numpy as np
import pytest
import rioxarray
import shapely
import xarray as xr

import xchm
from tests.helpers import CORRELATION, QUICK, made_map, no_computing
from xchm import XchmError
from xchm.assessment import validated_map
from xchm.mapping.attributes import ErrorRecord
from xchm.model.footprint import Footprint
from xchm.uncertainty.calibration import Calibration, Residuals


def years(shared=0.0):
    """Two maps of unchanged ground, with right Gaussian error bars."""
    generator, calibration = (
        np.random.default_rng(0),
        Calibration((1.0,), (1.0,), Residuals.gaussian()),
    )
    record = ErrorRecord(calibration, CORRELATION, Footprint(), {"target": "height"})
    common, maps = generator.normal(size=(200, 200)), []
    for sigma in 1, 3:
        z = shared**0.5 * common + (1 - shared) ** 0.5 * generator.normal(size=common.shape)
        maps.append(made_map(25 + sigma * z, sigma**2, record=record))
    return maps


@pytest.mark.parametrize(("alpha", "shared"), [(0.05, 0), (0.2, 0), (0.05, 0.7)])
def test_unchanged_ground_is_flagged_at_the_stated_rate(alpha, shared):
    earlier, later = years(shared)
    result = later.chm.change(earlier, alpha=alpha, correlation=shared)
    assert result.significant.mean() == pytest.approx(alpha, rel=0.1)
    bounds = result.chm.interval(1 - alpha)
    assert (((bounds.lower > 0) | (bounds.upper < 0)) != result.significant).mean() < 1e-4


def test_change_is_a_lazy_map_of_the_overlap(tmp_path):
    earlier, later = years()
    later.height[:50, :50], earlier.height[60] = 0, np.nan
    with no_computing():
        result = later.chunk(64).chm.change(earlier.isel(x=slice(10, 150)).sortby("y"))
    result.chm.to_zarr(tmp_path / "change.zarr")
    result = xchm.open_map(tmp_path / "change.zarr")
    np.testing.assert_array_equal(result.change, (later.height - earlier.height)[:, 10:150])
    assert result.significant[:50, :40].all()
    assert not result.significant[60].any()
    cut = gpd.GeoSeries(
        [shapely.box(*result.isel(y=slice(50), x=slice(40)).rio.bounds())], crs=32633
    )
    (row,) = result.chm.zonal(cut).itertuples()
    assert row.lower < -25 < row.upper < -23


def test_maps_that_cannot_be_compared():
    earlier, later = years()
    for message, other in {
        "reproject_match": earlier.assign_coords(x=earlier.x + 5),
        "don't overlap": earlier.assign_coords(x=earlier.x + 5000),
        "definition": earlier.assign_attrs(target_definition='{"aggregate": "max"}'),
    }.items():
        with pytest.raises(XchmError, match=message):
            later.chm.change(other)
    with pytest.raises(XchmError, match="Score each year"):
        later.chm.change(earlier).chm.score(later.height)


def test_a_trained_model_finds_clear_cuts_and_little_else(trained):
    _, cube, height = trained
    whole, labels = xchm.sample.forest(256, dates=6, seed=2)
    model = whole[list(cube)].chm.fit(labels[:, :208], **QUICK | {"max_steps": 400})
    cut = (height > 10) & (height.y > height.y[100])
    next_year = xchm.sample.forest(
        256, dates=6, seed=2, year=2024, felled=np.arange(256)[:, None] < 100
    )[0]
    both = xr.concat([cube, next_year[list(cube)].sel(x=cube.x)], "time")
    out = both.chm.predict(model, period="year").compute()
    flagged = out.chm.change(out.sel(year=2023)).significant
    assert not flagged.sel(year=2023).any()
    assert flagged[1].values[cut].mean() > 0.8
    assert flagged[1, 110:].values[height[110:] > 2].mean() < 0.06


def test_summaries_equal_numpys(monkeypatch):
    monkeypatch.setattr(validated_map, "SIDE", 64)
    generator = np.random.default_rng(0)
    parts = {name: generator.lognormal(size=(200, 200)) for name in ("aleatoric", "epistemic")}
    one = made_map(generator.gamma(3, 4, (200, 200)), sum(parts.values()), **parts)
    one = one.where(one.x > one.x[70])
    out = xr.concat([one, one * np.nan], "year").assign_coords(year=[2022, 2023])
    summary, ratios = out.chm.summary(), out.chm.epistemic_ratio()
    assert (
        summary["count"].values.tolist() == ratios["count"].sum("bin").values.tolist() == [25800, 0]
    )
    expected = one.height.quantile(summary["quantile"].values)
    np.testing.assert_allclose(summary.quantiles[0], expected, atol=0.02)
    np.testing.assert_allclose(summary["mean"], out.height.mean(["y", "x"]), rtol=1e-5)
    np.testing.assert_allclose(summary.epistemic, out.epistemic.mean(["y", "x"]), rtol=1e-5)
    ratio = one.epistemic / one.aleatoric
    assert ratios["median"][0] == pytest.approx(ratio.median().item(), rel=0.01)
    assert ratios.share_over_1[0] == pytest.approx((ratio > 1).sum().item() / 25800)


def test_unfamiliar_imagery_is_flagged_in_any_chunks(trained):
    model, cube, _ = trained
    odd = (cube.y > cube.y[120]) & (cube.y < cube.y[60])
    cube = cube.assign(B11=cube.B11.where(~odd, 3 * cube.B11))
    flags = cube.chm.predict(model).unfamiliar.compute()
    assert flags[80:100].mean() > 0.9
    assert flags[150:].mean() < 0.1
    part = cube.isel(y=slice(61, 170)).sortby("y").chm.predict(model, chunks=(19, 22))
    np.testing.assert_array_equal(part.unfamiliar[::-1][24:-24], flags[85:146])


def test_finland_in_july_knows_that_nicaragua_is_foreign(real_data):
    training, others = [], []
    for site in "ab":
        cube = xr.load_dataset(real_data / "finland" / f"site-{site}.nc").chm.prepare()
        labels = rioxarray.open_rasterio(
            real_data / "finland" / f"site-{site}-biomass.tif", masked=True
        )
        july = cube.sel(time=cube.time.dt.month == 7)
        training.append((july.isel(x=slice(192)), labels[0, :, :192]))
        others.append(july.isel(x=slice(176, None)))
    model = xchm.fit(*zip(*training, strict=True), target="biomass", **QUICK)
    tropics = xr.load_dataset(real_data / "nicaragua" / "cube.nc").chm.predict(model)
    assert np.mean([cube.chm.predict(model).unfamiliar[:, 24:] for cube in others]) <= 0.1
    assert tropics.chm.summary().unfamiliar >= 0.8
