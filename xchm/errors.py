"""The errors and warnings that xchm gives for bad input. Each names the cause and the fix."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path


class XchmError(ValueError):
    """A wrong argument, and the base of the others."""


class CubeError(XchmError):
    """The imagery can't be used as it is, or doesn't suit the model."""


class LabelError(XchmError):
    """The reference can't be used as it is."""


class ModelError(XchmError):
    """No model was given, or its file can't be read."""


class AssetError(OSError, CubeError):
    """A catalogue or one of its files can't be read."""


class StoreError(OSError, XchmError):
    """A store is unfinished, belongs to another job, or can't be reached or written."""


class XchmWarning(UserWarning):
    """Part of the input was left out, or the work goes on in another way than was asked for."""


def warn(message: str) -> None:
    """Warn, and point at the user's own line of code."""
    package = f"{Path(__file__).parent}{os.sep}"
    warnings.warn(message, XchmWarning, skip_file_prefixes=(package,))


def list_some(names: Iterable[object], most: int = 12) -> str:
    """List the first few names for a message, and count the others.

    >>> list_some("abcd", 2)
    'a, b and 2 more'
    """
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
