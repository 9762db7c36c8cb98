"""Canopy height maps with honest error bars from Sentinel-2 time series, in xarray."""

import sys
from contextlib import suppress
from importlib import import_module

# Each name in __init__.pyi is imported on its first use, so the command line starts at once.
# The networks also load on a GPU host that has only PyTorch, and lacks these two libraries.
with suppress(ModuleNotFoundError):
    from lazy_loader import attach_stub

    __getattr__, __dir__, __all__ = attach_stub(__name__, __file__)

if sys.modules.get("xarray"):
    import_module("xchm.accessor")
else:
    with suppress(ModuleNotFoundError):
        from wrapt import register_post_import_hook

        register_post_import_hook(lambda _: import_module("xchm.accessor"), "xarray")
