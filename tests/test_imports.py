"""What is imported when, each in a new process. Start-up time follows from it."""

import ast
import inspect
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import xchm

HEAVY = {"dask", "matplotlib", "numba", "pyproj", "rasterio", "scipy", "sklearn", "torch"}


def imported_by(program):
    program += "\nimport sys; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    return set(output.splitlines()[-1].split())


def test_help_imports_no_numerical_library():
    modules = imported_by(
        "import contextlib, xchm.cli\n"
        "for command in '', 'demo', 'fit', 'calibrate', 'predict', 'report', 'info':\n"
        "    with contextlib.suppress(SystemExit):\n"
        "        xchm.cli.main([*command.split(), '--help'])"
    )
    assert not modules & {"numpy", "xarray", *HEAVY}


@pytest.mark.parametrize("order", ["xarray, xchm", "xchm, xarray", "xchm.accessor, xarray"])
def test_the_accessor_comes_in_any_order_and_brings_nothing_with_it(order):
    modules = imported_by(f"import {order}; xarray.Dataset.chm, xarray.DataArray.chm")
    assert {name for name in modules if name.startswith("xchm")} == {"xchm", "xchm.accessor"}
    assert not modules & HEAVY


def test_the_verbs_leave_the_heavy_libraries_for_their_call():
    assert not imported_by("from xchm import *; predict.__doc__") & HEAVY


def test_a_lazy_map_needs_neither_pytorch_nor_numba():
    folder = Path(__file__).parent / "stored" / "format-1"
    modules = imported_by(
        f"import xarray, xchm; cube = xarray.open_dataset({str(folder / 'cube.nc')!r}, chunks=8)\n"
        f"cube.chm.predict({str(folder / 'convlstm.safetensors')!r})"
    )
    assert not modules & {"numba", "torch"}


def test_the_networks_need_only_pytorch_and_triton():
    folder = Path(xchm.__file__).parent
    patterns = ["networks/*.py", "engines/*.py", *["engines/cuda/*.py"] * bool(find_spec("triton"))]
    paths = [path for pattern in patterns for path in folder.glob(pattern)]
    names = {".".join(path.relative_to(folder).with_suffix("").parts) for path in paths}
    absent = HEAVY - {"torch"} | {"lazy_loader", "msgspec", "pandas", "wrapt", "xarray"}
    modules = imported_by(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        + "\n".join(f"import xchm.{name}" for name in names)
    )
    assert "xchm.engines.pytorch" in modules


def test_type_checkers_and_completion_see_the_names_that_programs_get():
    stub = ast.parse(Path(xchm.__file__).with_suffix(".pyi").read_text())
    typed = [alias.name for node in stub.body for alias in node.names]
    assert sorted(typed) == sorted(xchm.__all__) == dir(xchm)
    assert all(getattr(xchm, name).__doc__ for name in typed)
    assert not hasattr(xchm, "perdict")


def test_a_verb_keeps_its_signature_and_docstring(cube):
    for name in (name for name in dir(cube.chm) if name[0] != "_"):
        method, function = getattr(cube.chm, name), getattr(xchm, name)
        assert method.__doc__ == function.__doc__
        expected = list(inspect.signature(function).parameters.values())[1:]
        assert list(inspect.signature(method).parameters.values()) == expected
