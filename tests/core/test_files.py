"""A file is written whole or not at all."""

import os

import pytest

from xchm.core.files import atomic_write, write_through_draft


@pytest.mark.parametrize("flush", [False, True])
def test_a_draft_replaces_the_file_and_is_flushed_only_if_asked(tmp_path, monkeypatch, flush):
    path, flushed = tmp_path / "a", []
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", flushed.append)
    with write_through_draft(tmp_path / "a.part", path, flush) as draft:
        draft.write_text("new")
        assert path.read_text() == "old"
    assert (path.read_text(), list(tmp_path.iterdir()), bool(flushed)) == ("new", [path], flush)


@pytest.mark.parametrize("started", [False, True])
def test_a_failure_keeps_the_old_file_and_leaves_no_draft(tmp_path, started):
    path = tmp_path / "a"
    path.write_text("old")
    if started:
        (tmp_path / "a.part").write_text("half")
    with pytest.raises(KeyboardInterrupt), write_through_draft(tmp_path / "a.part", path):
        raise KeyboardInterrupt
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_a_file_that_another_run_wrote_meanwhile_is_kept(tmp_path):
    path = tmp_path / "a"

    def write():
        with atomic_write(path, overwrite=False) as draft:
            draft.write_text("ours")
            path.write_text("theirs")

    with pytest.raises(FileExistsError, match="overwrite=True"):
        write()
    assert (path.read_text(), list(tmp_path.iterdir())) == ("theirs", [path])
