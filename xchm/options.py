"""Settings that outlast one call."""

import os
from types import EllipsisType
from typing import Any

OPTIONS: dict[str, Any] = {
    "model": None,
    "progress": os.environ.get("XCHM_PROGRESS") != "0",
    "attempts": 9,
    "timeout": 30.0,
    "download_cache": 4e9,
}


class set_options:
    """Set options for the rest of the program, or inside a ``with`` block.

    An option that is not passed keeps the value that it has.

    Parameters
    ----------
    model : Model, str, path or None, default None
        The model that ``predict`` uses when it is given none.
    progress : bool, default True
        Whether to show progress bars, and what a search found. ``XCHM_PROGRESS=0`` in the
        environment hides them from the start.
    attempts : int, default 9
        How often a request is tried. Nine attempts span about 20 seconds. A server that is
        throttling (HTTP 429, 503 or 504) gets twice as many, which span about ten minutes.
    timeout : float, default 30
        The seconds of silence after which an HTTP request fails.
    download_cache : float, default 4e9
        The most bytes of imagery that each process keeps in the temporary folder.

    Examples
    --------
    >>> with xchm.set_options(model=model):
    ...     cube.chm.predict().model_id == model.identity
    True
    """

    def __init__(
        self,
        *,
        model: Any = ...,
        progress: bool | EllipsisType = ...,
        attempts: int | EllipsisType = ...,
        timeout: float | EllipsisType = ...,
        download_cache: float | EllipsisType = ...,
    ) -> None:
        arguments = locals()
        options = {name: arguments[name] for name in OPTIONS if arguments[name] is not ...}
        self._previous = {name: OPTIONS[name] for name in options}
        OPTIONS.update(options)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        OPTIONS.update(self._previous)
