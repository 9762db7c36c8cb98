"""Progress bars and notices, in a terminal or a notebook."""

import logging
import sys
import warnings
from collections.abc import Iterable
from functools import cache
from typing import Any, TextIO

from xchm.options import OPTIONS


def progress_bar(title: str, over: Iterable[Any] | None = None, **options: Any) -> Any:
    """``options`` are tqdm's."""
    return _tqdm()(over, title, file=_stream(), disable=not OPTIONS["progress"], **options)


def notice(text: str) -> None:
    """Tell the user something that is no fault."""
    logging.getLogger("xchm").info(text)
    if OPTIONS["progress"]:
        print(text, file=_stream())


def _stream() -> TextIO:
    """A notebook shows stderr in red, as a fault."""
    return sys.stdout if "ipykernel" in type(sys.stdout).__module__ else sys.stderr


@cache
def _tqdm() -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # It draws with text then.
        from tqdm.auto import tqdm
    return tqdm
