"""Numba, as every kernel here uses it. Import this late: it takes a third of a second."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba

_OPTIONS = {"nogil": True, "error_model": "numpy"}


def kernel(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, cache=True, **_OPTIONS)
    except RuntimeError:  # No folder can be written, so each process compiles for itself.
        return numba.njit(function, **_OPTIONS)
