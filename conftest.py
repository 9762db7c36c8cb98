"""The docstrings' examples get the names that docs/api.md gives them, and an empty folder."""

import re
from functools import cache
from pathlib import Path

import pytest


@cache
def _shared():
    import xchm

    page = (Path(__file__).parent / "docs" / "api.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {"xchm": xchm})
    return {name: names[name] for name in ("xchm", "cube", "height", "model", "out")}


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A file's tests share fixtures, so they go to one worker.

    The option --dist=loadfile would do that too, but pytest-benchmark refuses to run with it.
    """
    from xdist.scheduler import LoadFileScheduling

    return LoadFileScheduling(config, log)


@pytest.fixture(autouse=True)
def _examples(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
        request.getfixturevalue("doctest_namespace").update(_shared())
