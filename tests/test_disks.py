"""A full disk, a locked folder and a rival run lose nothing, and leave nothing half written."""

import errno
import os
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import xarray as xr

import xchm
from xchm import StoreError
from xchm.cli import main
from xchm.storage import geotiff, zarr_store
from xchm.storage.journal import Journal

resource = pytest.importorskip("resource")


@contextmanager
def files_of_at_most(size):
    """The system refuses each write past this, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "/.xchm" not in str(path))
    return {path: path.read_bytes() for path in files}


WRITERS = {
    "model": lambda archive, data, path: archive.model.save(path, overwrite=True),
    "zarr": lambda archive, data, path: data.chm.to_zarr(path, overwrite=True),
    "cog": lambda archive, data, path: data.chm.to_cog(path, overwrite=True),
    "report": lambda archive, data, path: data.chm.report(path, overwrite=True),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_full_disk_keeps_the_old_output_and_is_named(archive, tmp_path, write):
    write(archive, archive.map, tmp_path / "out")
    before, other = contents(tmp_path), archive.map.isel(x=slice(1, None))
    with pytest.raises(StoreError) as caught, files_of_at_most(20_000):
        write(archive, other, tmp_path / "out")
    assert re.search(f"(?i){re.escape(str(tmp_path))}.*make room", str(caught.value))
    assert contents(tmp_path) == before
    write(archive, other, tmp_path / "out")


def test_a_geotiff_that_gdal_cut_short_without_a_word_is_not_kept(archive, tmp_path, monkeypatch):
    copy = rasterio.shutil.copy

    def cut_short(source, path, **options):
        copy(source, path, **options)
        os.truncate(path, path.stat().st_size - 1000)

    monkeypatch.setattr(rasterio.shutil, "copy", cut_short)
    with pytest.raises(StoreError, match=r"height\.tif"):
        archive.map[["height"]].chm.to_cog(tmp_path)
    assert not contents(tmp_path)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_read_only_folder_is_named(archive, tmp_path, monkeypatch, write):
    def locked(path, *_, **__):  # Permissions don't bind root, whom CI may run as.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), os.fspath(path))

    with monkeypatch.context() as patch, pytest.raises(StoreError, match=r"Read-only.*Allow"):  # noqa: PT012
        patch.setattr(os, "mkdir", locked)
        write(archive, archive.map, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_trained_model_outlives_a_file_that_cannot_be_saved(model, tmp_path, monkeypatch, capsys):
    def train(*_, **__):
        Path("model").write_text("a rival's")
        return model

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("xchm.cli.commands._train", train)
    assert main(["fit", "lidar.tif", "-o", "model"]) == 1
    spare = re.search(r"copy it from (.*)\.$", capsys.readouterr().err)[1]
    assert xchm.Model.load(spare).identity == model.identity
    assert Path("model").read_text() == "a rival's"


@contextmanager
def overtaken_by(rival, owner, name):
    """``rival`` runs just before the first call of this function."""
    real = getattr(owner, name)

    def late(*arguments):
        patch.undo()
        rival()
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, late)
        yield


def test_a_run_that_is_overtaken_as_it_begins_leaves_the_rivals_map(archive, tmp_path):
    with (
        overtaken_by(lambda: archive.map.chm.to_zarr(tmp_path), Journal, "save"),
        pytest.raises(FileExistsError, match="another map"),
    ):
        (archive.map.height + 1).chm.to_zarr(tmp_path)
    xr.testing.assert_equal(xchm.open_map(tmp_path), archive.map)


def test_a_run_does_not_discard_a_rival_that_began_just_after_it_looked(archive, tmp_path):
    def begin():
        with pytest.raises(ZeroDivisionError), overtaken_by(lambda: 1 / 0, Journal, "finish"):
            archive.map.chm.to_zarr(tmp_path)

    with (
        overtaken_by(begin, zarr_store, "_begin"),
        pytest.raises(StoreError, match="Another run"),
    ):
        (archive.map.height + 1).chm.to_zarr(tmp_path)
    with pytest.raises(StoreError, match="1 of 1 tiles"):
        xchm.open_map(tmp_path)


def test_two_runs_never_mix_their_geotiffs(archive, tmp_path):
    def rival():
        with pytest.raises(StoreError, match="Another run"):
            (archive.map + 1).chm.to_cog(tmp_path, overwrite=True)

    with overtaken_by(rival, geotiff, "write_geotiff"):
        archive.map.chm.to_cog(tmp_path)
    for name, layer in archive.map.items():
        with rasterio.open(tmp_path / f"{name}.tif") as file:
            np.testing.assert_array_equal(file.read(1), layer)
