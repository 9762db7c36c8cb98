import re
import shlex

import pytest
import xarray as xr

import xchm
from tests.helpers import assert_same_map
from xchm.cli import main
from xchm.options import OPTIONS


@pytest.fixture
def shell(archive, server, tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with the file "model"; $API is our server."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(OPTIONS, "progress", True)
    archive.model.save("model")

    def run(command, status=0):
        assert main(shlex.split(command.replace("$API", f"{server.url}/stac"))) == status
        return "".join(capsys.readouterr())

    return run


def test_predict_and_info(shell, archive, server):
    command = "predict -m model --source $API --dates 2023 --precision exact -o 'my map.zarr'"
    printed = shell(f"{command} --cog tifs")
    assert re.search("(?s)height.tif.*Found 4 dates.*100%", printed)
    assert_same_map(xchm.open_map("my map.zarr").compute(), archive.map)
    assert "already holds this map" in shell(command)
    assert "--overwrite" in shell(f"{command} --dates 2023-05", 1)
    printed = shell("info 'my map.zarr'")
    for fact in (
        "Finished map",
        "96 by 144 px of 10 m",
        "stac_items (4): day0",
        archive.model.identity,
    ):
        assert fact in printed
    assert shell("info model") == f"{archive.model}\n"


def test_a_dry_run_reads_only_headers_and_writes_nothing(shell, server, tmp_path):
    printed = shell("predict -m model --source $API -o map.zarr --chunks 48 --dry-run")
    assert re.search(
        r"Tiles: 6 of 48 by 48 px, 6 with.*\nBytes to read: about \d.*kiB\nEst", printed
    )
    assert len(server.files_read()) == 3
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_an_unreadable_file_is_named_with_the_flag_that_skips_it(shell, server):
    server.broken = {"day3/B04": 404}
    command = "predict -q -m model --source $API -o map.zarr"
    assert re.fullmatch(r"xchm: .*day3/B04.tif .* --skip day3\b.*\n", shell(command, 1))
    assert "Unfinished map: 0 of" in shell("info map.zarr")
    shell(f"{command} --skip day3")
    assert "skipped_items (1): day3" in shell("info map.zarr")


def test_fit_takes_its_region_from_the_reference(shell, archive, server, tmp_path):
    archive.map.height[:40, :48].clip(1, 40).rio.to_raster("lidar.tif")
    command = "fit lidar.tif --source $API --bands red nir --members 1 --max-steps 1 --slots 2 -o"
    assert "--overwrite" in shell(f"{command} model", 1)
    assert not server.log
    assert "MAE" in shell(f"{command} new")
    spec = xchm.Model.load("new").spec
    assert (spec.bands, spec.members, len(spec.slots)) == (("B04", "B08"), 1, 2)
    assert server.searches[0]["bbox"][2] < server.items[0]["bbox"][2] - 0.01
    assert {path.name for path in tmp_path.iterdir()} == {"model", "lidar.tif", "new"}


def test_a_table_fine_tuning_and_calibrating(shell, archive):
    table = archive.map.height[::4, ::4].clip(1, 40).to_dataframe("H").reset_index()
    table[["x", "y", "H"]].assign(dbh=1).to_csv("plots.csv", sep=";", decimal=",", index=False)
    command = "fit plots.csv --source $API --architecture attention --members 1 --max-steps 1 -o a"
    assert "--bbox" in shell(command, 1)
    shell(f"{command} --reference-crs EPSG:32633 --column h --aggregate p90 --balance 0.5")
    shared = "plots.csv --source $API --reference-crs EPSG:32633"
    shell(f"fit {shared} --init a --max-steps 1 -o b")
    assert "held-out blocks" in shell(f"calibrate {shared} -m b -o c")
    first, tuned, calibrated = map(xchm.Model.load, "abc")
    assert (first.spec.training["balance"], tuned.spec.training["init"]) == (0.5, first.identity)
    assert (calibrated.spec.target.definition, calibrated.spec.architecture) == ("p90", "attention")


def test_a_stored_cube_and_a_cluster(shell, archive, processes):
    xchm.open_stac(archive.items).to_netcdf("cube.nc")
    address = processes.scheduler_address
    shell(f"predict -m model --source cube.nc --precision exact -o a.zarr --scheduler {address}")
    assert_same_map(xr.open_zarr("a.zarr").compute(), archive.map)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict -m model --source $API", "--output"),
        ("predict -o a.zarr --source $API", "XCHM_MODEL"),
        ("predict -m model -o a.zarr", "needs --datetime, and --bbox or --geometry"),
        ("predict -m model -o a.zarr --source $API --bbox -60 -61 -59 -60", "Found no"),
        ("predict -m model -o a.zarr --source $API --scheduler cluster", "tcp://"),
        ("predict -m model -o a.zarr --source $API --workers 0", "at least 1"),
        ("predict -m model -o a.zarr --source a.nc --dates 2023", "--datetime is for a search"),
        ("predict -m model -o a.zarr --source a.nc", "Can't open a.nc"),
        ("predict -m model -o . --source $API", "no Zarr store"),
        ("fit absent.tif -o new", "Can't open absent.tif"),
        ("info absent", "absent"),
        ("info .", "No map at"),
    ],
)
def test_mistakes_get_a_message(shell, command, message):
    assert message in shell(command, 1)
