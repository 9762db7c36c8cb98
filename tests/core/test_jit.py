"""Numba's cache follows all the source that a kernel inlines."""

import shutil
import subprocess
import sys
from pathlib import Path

import xchm


def test_a_change_in_another_file_reaches_a_cached_kernel(tmp_path):
    package = tmp_path / "xchm"
    shutil.copytree(Path(xchm.__file__).parent / "core", package / "core")
    (package / "__init__.py").touch()
    (package / "user.py").write_text(
        "from xchm.core.jit import kernel\n"
        "from xchm.constant import VALUE\n"
        "@kernel\ndef value(): return VALUE\n"
    )
    program = "from xchm.user import value; print(value(), len(value.stats.cache_hits))"
    found = []
    for value in 1, 1, 22:
        (package / "constant.py").write_text(f"VALUE = {value}\n")
        output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
        found.append(output.split())
    assert found == [["1", "0"], ["1", "1"], ["22", "0"]]
