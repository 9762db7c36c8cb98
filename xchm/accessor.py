"""``.chm`` on Datasets and DataArrays. It binds the free functions and does nothing else."""

from collections.abc import Callable
from types import MethodType
from typing import Any, Concatenate

import xarray as xr

import xchm


class _Bound[**P, R]:
    """A method whose ``self`` is the xarray object, so the signature and docstring carry over.

    ``find`` gives the function, whose module is not imported before then.
    """

    def __init__(self, find: Callable[[], Callable[Concatenate[Any, P], R]]) -> None:
        self.find = find

    def __get__(self, accessor: Accessor | None, owner: type) -> Callable[P, R]:
        function: Any = self.find()
        return function if accessor is None else MethodType(function, accessor._data)


@xr.register_dataset_accessor("chm")
@xr.register_dataarray_accessor("chm")
class Accessor:
    """Canopy height mapping. Each method is the function of the same name in ``xchm``."""

    def __init__(self, data: xr.Dataset | xr.DataArray) -> None:
        self._data = data

    prepare = _Bound(lambda: xchm.prepare)
    rasterize = _Bound(lambda: xchm.rasterize)
    fit = _Bound(lambda: xchm.fit)
    fit_plots = _Bound(lambda: xchm.fit_plots)
    compare_methods = _Bound(lambda: xchm.compare_methods)
    calibrate = _Bound(lambda: xchm.calibrate)
    predict = _Bound(lambda: xchm.predict)
    plan = _Bound(lambda: xchm.plan)
    interval = _Bound(lambda: xchm.interval)
    to_zarr = _Bound(lambda: xchm.to_zarr)
    to_cog = _Bound(lambda: xchm.to_cog)
    score = _Bound(lambda: xchm.score)
    reliability = _Bound(lambda: xchm.reliability)
    error_by = _Bound(lambda: xchm.error_by)
    scatter = _Bound(lambda: xchm.scatter)
    score_objects = _Bound(lambda: xchm.score_objects)
    zonal = _Bound(lambda: xchm.zonal)
    change = _Bound(lambda: xchm.change)
    summary = _Bound(lambda: xchm.summary)
    epistemic_ratio = _Bound(lambda: xchm.epistemic_ratio)
    slope = _Bound(lambda: xchm.slope)
    aspect = _Bound(lambda: xchm.aspect)
    cloud_cover = _Bound(lambda: xchm.cloud_cover)
    plot = _Bound(lambda: xchm.plot)
    report = _Bound(lambda: xchm.report)
