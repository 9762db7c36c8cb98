"""Canopy height maps with honest error bars from Sentinel-2 time series, in xarray."""

from xchm import accessor, sample
from xchm.assessment.intervals import interval
from xchm.errors import CubeError, LabelError, ModelError, XchmError
from xchm.imagery.prepare import prepare
from xchm.mapping.predict import predict
from xchm.mapping.store import open_map, to_zarr
from xchm.model import Model
from xchm.options import set_options
from xchm.training.fit import fit

__all__ = [
    "CubeError",
    "LabelError",
    "Model",
    "ModelError",
    "XchmError",
    "accessor",
    "fit",
    "interval",
    "open_map",
    "predict",
    "prepare",
    "sample",
    "set_options",
    "to_zarr",
]
