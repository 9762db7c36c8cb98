"""Settings that outlast one call."""

from __future__ import annotations

from typing import Any

OPTIONS: dict[str, Any] = {"model": None, "progress": True, "training_memory": 8e9}


class set_options:
    """Set options for good, or inside a ``with`` block.

    Parameters
    ----------
    model
        The `Model`, path or URL that ``predict`` uses when given none.
    progress
        Whether ``fit`` and ``to_zarr`` show progress bars.
    training_memory
        The most bytes of imagery that ``fit`` may load.

    Examples
    --------
    >>> with set_options(progress=False):
    ...     OPTIONS["progress"]
    False
    """

    def __init__(self, **options: Any) -> None:
        if unknown := sorted(options.keys() - OPTIONS.keys()):
            raise ValueError(f"Unknown options {unknown}. Choose from {sorted(OPTIONS)}.")
        self._previous = {name: OPTIONS[name] for name in options}
        OPTIONS.update(options)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        OPTIONS.update(self._previous)
