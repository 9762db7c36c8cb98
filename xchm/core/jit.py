"""Numba, as every kernel here uses it. Import this late: it takes a third of a second."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

from xchm.core.internals import stamp_numba_cache

_OPTIONS = {"nogil": True, "error_model": "numpy"}
_PACKAGE = Path(__file__).parents[1]


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function on its first call, and keep the result on disk."""
    try:
        compiled = numba.njit(function, cache=True, **_OPTIONS)
    except RuntimeError:  # No folder can be written, so each process compiles for itself.
        return numba.njit(function, **_OPTIONS)
    stamp_numba_cache(compiled, _source_hash())
    return compiled


@cache
def _source_hash() -> str:
    """Hash the modules that have kernels, and the modules from which those take names.

    Numba itself looks only at a kernel's own file. It would go on running old code after a change
    to a function or a constant that the kernel inlines from another file.
    """
    sources = {path: path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py"))}
    digest = hashlib.sha256()
    for source in sources.values():
        if re.search(rb"^ *from xchm\.core\.jit import", source, re.MULTILINE):
            digest.update(source)
            for module in re.findall(rb"^from xchm\.([\w.]+) import", source, re.MULTILINE):
                path = _PACKAGE.joinpath(*module.decode().split(".")).with_suffix(".py")
                digest.update(sources.get(path, b""))
    return digest.hexdigest()
