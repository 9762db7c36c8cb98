"""Canopy height maps with honest error bars from Sentinel-2 time series, in xarray."""

# Each name is imported on its first use. So the command line starts at once, and the networks
# load on a host that has only PyTorch.

import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

_NAMES = {
    "assessment.change": "change",
    "assessment.cloudiness": "cloud_cover",
    "assessment.figures.plot": "plot",
    "assessment.intervals": "interval",
    "assessment.objects": "score_objects",
    "assessment.report": "report",
    "assessment.scoring": "error_by reliability scatter score",
    "assessment.summaries": "epistemic_ratio summary",
    "assessment.terrain": "aspect slope",
    "assessment.zonal": "zonal",
    "errors": "AssetError CubeError LabelError ModelError StoreError XchmError XchmWarning",
    "imagery.prepare": "prepare",
    "imagery.stac.opening": "open_stac",
    "mapping.planning": "plan",
    "mapping.predict": "predict",
    "mapping.storage.cog": "to_cog",
    "mapping.storage.maps": "open_map to_zarr",
    "model": "Model",
    "options": "set_options",
    "reference.rasterize": "rasterize",
    "training.calibrate": "calibrate",
    "training.fit": "fit",
    "training.plots.compare": "compare_methods",
    "training.plots.fit": "fit_plots",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

if TYPE_CHECKING:
    from xchm import accessor, sample
    from xchm.assessment.change import change
    from xchm.assessment.cloudiness import cloud_cover
    from xchm.assessment.figures.plot import plot
    from xchm.assessment.intervals import interval
    from xchm.assessment.objects import score_objects
    from xchm.assessment.report import report
    from xchm.assessment.scoring import error_by, reliability, scatter, score
    from xchm.assessment.summaries import epistemic_ratio, summary
    from xchm.assessment.terrain import aspect, slope
    from xchm.assessment.zonal import zonal
    from xchm.errors import (
        AssetError,
        CubeError,
        LabelError,
        ModelError,
        StoreError,
        XchmError,
        XchmWarning,
    )
    from xchm.imagery.prepare import prepare
    from xchm.imagery.stac.opening import open_stac
    from xchm.mapping.planning import plan
    from xchm.mapping.predict import predict
    from xchm.mapping.storage.cog import to_cog
    from xchm.mapping.storage.maps import open_map, to_zarr
    from xchm.model import Model
    from xchm.options import set_options
    from xchm.reference.rasterize import rasterize
    from xchm.training.calibrate import calibrate
    from xchm.training.fit import fit
    from xchm.training.plots.compare import compare_methods
    from xchm.training.plots.fit import fit_plots
else:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(import_module(f"xchm.{_HOMES[name]}"), name)
        if name in __all__:
            return import_module(f"xchm.{name}")
        raise AttributeError(f"module 'xchm' has no attribute {name!r}")


__all__ = [
    "AssetError",
    "CubeError",
    "LabelError",
    "Model",
    "ModelError",
    "StoreError",
    "XchmError",
    "XchmWarning",
    "accessor",
    "aspect",
    "calibrate",
    "change",
    "cloud_cover",
    "compare_methods",
    "epistemic_ratio",
    "error_by",
    "fit",
    "fit_plots",
    "interval",
    "open_map",
    "open_stac",
    "plan",
    "plot",
    "predict",
    "prepare",
    "rasterize",
    "reliability",
    "report",
    "sample",
    "scatter",
    "score",
    "score_objects",
    "set_options",
    "slope",
    "summary",
    "to_cog",
    "to_zarr",
    "zonal",
]


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})


def _add_accessor(_: object = None) -> None:
    import_module("xchm.accessor")


if sys.modules.get("xarray"):
    _add_accessor()
else:
    with suppress(ModuleNotFoundError):
        import_module("wrapt").register_post_import_hook(_add_accessor, "xarray")
