import numpy as np
import odc.stac
import pytest
import xarray as xr
from matplotlib.image import imread
from sklearn.ensemble import HistGradientBoostingRegressor

import xchm
from xchm.cli import main


def test_the_demo_runs_from_items_to_a_picture(tmp_path, capsys):
    folder = tmp_path / "my demo"
    assert main(["demo", str(folder), "--size", "30", "--steps", "1"]) == 0
    printed = capsys.readouterr().out
    assert "simulated" in printed
    assert "Held-out eastern strip" in printed
    assert xchm.Model.load(folder / "model.safetensors").spec.simulated
    assert xchm.open_map(folder / "map.zarr").height.notnull().all()
    assert imread(folder / "demo.png").std() > 0.1
    assert "by cloud cover" in (folder / "report.html").read_text("utf-8")
    assert main(["demo", str(folder)]) == 1
    assert "Name a new folder" in capsys.readouterr().err


@pytest.mark.parametrize("level", ["L1C", "L2A"])
def test_written_items_load_back_to_the_same_cube(tmp_path, level):
    cube, _ = xchm.sample.forest(20, dates=3, level=level)
    items = xchm.sample.write_items(cube, tmp_path / "items")
    loaded = odc.stac.load(items).chm.prepare(items=items)
    xr.testing.assert_equal(loaded, cube)
    assert loaded.attrs["xchm_simulated"]


def test_the_simulation_is_seeded_and_another_year_has_the_same_forest():
    first, same, later = (xchm.sample.forest(16, 3, 5, year=year) for year in (2023, 2023, 2024))
    xr.testing.assert_identical(first[0], same[0])
    xr.testing.assert_identical(first[1], later[1])
    assert not np.array_equal(first[0].B04, later[0].B04)


def test_time_and_texture_both_tell_height_in_the_simulation():
    cube, height = xchm.sample.forest((160, 320), dates=8)
    bands = np.log(cube[["B04", "B08", "B11"]].to_dataarray())
    summer = bands.isel(time=[3 + int(cube["eo:cloud_cover"][3:6].argmin("time"))])

    def error(*layers):
        features = np.concatenate([layer.values.reshape(-1, height.size) for layer in layers]).T
        labels, half = height.values.ravel(), height.size // 2
        learner = HistGradientBoostingRegressor(max_iter=40, random_state=0)
        return np.abs(
            learner.fit(features[:half], labels[:half]).predict(features[half:]) - labels[half:]
        ).mean()

    texture = summer.rolling(x=5, y=5, center=True, min_periods=1).std()
    assert error(bands) < 0.9 * error(summer)
    assert error(summer, texture) < 0.9 * error(summer)
