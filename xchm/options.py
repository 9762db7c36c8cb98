"""Settings that outlast one call."""

import os
from typing import Any

from xchm.errors import XchmError

OPTIONS: dict[str, Any] = {
    "model": None,
    "progress": os.environ.get("XCHM_PROGRESS") != "0",
    "attempts": 9,
    "timeout": 30.0,
    "download_cache": 4e9,
}


class set_options:
    """Set options for good, or inside a ``with`` block.

    Parameters
    ----------
    model
        The `Model`, path or URL that ``predict`` uses when given none.
    progress
        Whether to show progress bars, and what a search found. ``XCHM_PROGRESS=0`` in the
        environment hides them from the start.
    attempts
        How often a request is tried. Nine attempts span about 20 seconds. A server that is
        throttling (HTTP 429, 503 or 504) gets twice as many, which span about ten minutes.
    timeout
        The seconds of silence after which an HTTP request fails.
    download_cache
        The most bytes of imagery that each process keeps in the temporary folder.

    Examples
    --------
    >>> with xchm.set_options(model=model):
    ...     cube.chm.predict().model_id == model.identity
    True
    """

    def __init__(self, **options: Any) -> None:
        if unknown := sorted(options.keys() - OPTIONS.keys()):
            raise XchmError(f"Unknown options {unknown}. Choose from {sorted(OPTIONS)}.")
        self._previous = {name: OPTIONS[name] for name in options}
        OPTIONS.update(options)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        OPTIONS.update(self._previous)
