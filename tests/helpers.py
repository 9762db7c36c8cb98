"""Small cubes, items and models, and the paper's equations written out."""

from contextlib import contextmanager

import dask
import numpy as np
import pandas as pd
import rasterio
import xarray as xr
from affine import Affine
from msgspec import structs
from scipy.signal import correlate
from scipy.special import expit

from tests.engines.checks import lively_network
from xchm.imagery.cube import inspect_cube
from xchm.imagery.slots import make_slots
from xchm.mapping.attributes import ErrorRecord
from xchm.model.footprint import Footprint
from xchm.model.model import Model
from xchm.model.spec import InputGroup, Spec, Target
from xchm.networks.base import weights_of
from xchm.uncertainty.applicability import Applicability
from xchm.uncertainty.calibration import Calibration, Residuals
from xchm.uncertainty.correlogram import EVERYWHERE, Correlation

WEST, NORTH = 500_000, 5_000_000
TRANSFORM = Affine(10, 0, WEST, 0, -10, NORTH)
RESIDUALS = Residuals((10.0, 20.0), ((-2.0, 0.0, 3.0), (-4.0, 0.0, 2.0)))
CALIBRATION = Calibration((1.0, 100.0), (2.0, 200.0), RESIDUALS)
CORRELATION = Correlation((0.0, 30.0, 200.0, EVERYWHERE), (0.3, 0.4, 0.25, 0.05), 30.0)
HEIGHT = Target(
    name="height",
    units="m",
    quantity="canopy_height",
    non_negative=True,
    mean=15.0,
    std=8.0,
    calibration=CALIBRATION,
    correlation=CORRELATION,
    definition="mean",
)
QUICK = {"architecture": "attention", "members": 1, "max_steps": 2}


def random_model(data, members=2, architecture="convlstm", slots=None, min_slots=None, **changes):
    cube = inspect_cube(data)
    slots, bands = slots or make_slots(cube.acquisitions, 40), len(cube.bands)
    optical = InputGroup(
        name="sentinel-2",
        sensor="sentinel-2",
        channels=tuple(cube.bands),
        transform="reflectance",
        mean=(7.0,) * bands,
        std=(1.0,) * bands,
        slots=slots,
        min_slots=min_slots or max(len(slots) // 2, 1),
        level=cube.level,
    )
    targets = changes.pop("targets", (HEIGHT,))
    networks = [
        lively_network(bands, seed, architecture, 2 * len(targets)) for seed in range(members)
    ]
    fields = {
        "architecture": architecture,
        "members": members,
        "inputs": (optical,),
        "resolution": cube.resolution,
        "targets": targets,
        "applicability": Applicability(
            (0.0,), ((7.0,) * bands,), (tuple(np.eye(bands).ravel().tolist()),), (1.0,) * 100
        ),
        "receptive_radius": networks[0].receptive_radius,
        "radius_per_date": getattr(networks[0], "radius_per_date", 0),
        "halo": 3,
        "tolerates_half": False,
        "simulated": cube.simulated,
        "scores": {},
        "training": {},
    }
    return Model.from_members(Spec(**fields | changes), list(map(weights_of, networks)))


def uncalibrated(target):
    return structs.replace(target, calibration=None, correlation=None)


def paper_network(network, images, valid=None):
    """Section III-A of Alagialoglou et al. (2022), symbol by symbol, in float64."""
    p = {name: value.numpy().astype(float) for name, value in network.state_dict().items()}

    def conv(w, x):
        padded = np.pad(x, ((0, 0), (1, 1), (1, 1)))
        return np.concatenate([correlate(padded, kernel, "valid", "fft") for kernel in w])

    w_xi, w_xf, w_xo, w_xc = np.split(p["gates.weight"][:, :64], 4)
    w_hi, w_hf, w_ho, w_hc = np.split(p["gates.weight"][:, 64:], 4)
    b_i, b_f, b_o, b_c = np.split(p["gates.bias"][:, None, None], 4)
    h = c = np.zeros((64, *images.shape[2:]))
    for t, image in enumerate(np.asarray(images, float)):
        x = conv(p["features.weight"], image) + p["features.bias"][:, None, None]
        i_t = expit(conv(w_xi, x) + conv(w_hi, h) + b_i)
        f_t = expit(conv(w_xf, x) + conv(w_hf, h) + b_f)
        o_t = expit(conv(w_xo, x) + conv(w_ho, h) + b_o)
        c_t = f_t * c + i_t * np.tanh(conv(w_xc, x) + conv(w_hc, h) + b_c)
        h_t = o_t * np.tanh(c_t)
        seen = True if valid is None else np.asarray(valid[t])
        h, c = np.where(seen, h_t, h), np.where(seen, c_t, c)
    head = conv(p["head.weight"], c) + p["head.bias"][:, None, None]
    return np.tensordot(p["output.weight"][..., 0, 0], head, 1) + p["output.bias"][:, None, None]


def raw_cube(values, times=None, bands=("B04",), **coords):
    """A Dataset with these (time, y, x) values in every band, and no radiometric metadata."""
    steps, rows, columns = values.shape
    times = pd.date_range("2023-03-01", periods=steps, freq="20D") if times is None else times
    grid = {"y": NORTH - 5.0 - 10 * np.arange(rows), "x": WEST + 5.0 + 10 * np.arange(columns)}
    variables = dict.fromkeys(bands, (("time", "y", "x"), values))
    coords = {"time": pd.to_datetime(times, format="ISO8601"), **grid, **coords}
    return xr.Dataset(variables, coords, {"processing_level": "L2A"}).rio.write_crs(32633)


def raster(values, transform=TRANSFORM, crs=32633, **attrs):
    rows, columns = values.shape
    coords = {
        "y": transform.f + transform.e * (np.arange(rows) + 0.5),
        "x": transform.c + transform.a * (np.arange(columns) + 0.5),
    }
    return xr.DataArray(values, coords, ("y", "x"), attrs=attrs).rio.write_crs(crs)


def local_item(folder, name, time, values, properties, scaling=None, key="red"):
    """An item of one band, whose file, like many real ones, has no nodata tag."""
    path = folder / f"{name}.tif"
    rows, columns = values.shape
    profile = {"crs": "EPSG:32633", "transform": TRANSFORM, "dtype": "uint16"}
    with rasterio.open(path, "w", "GTiff", columns, rows, 1, **profile) as file:
        file.write(values.astype("uint16"), 1)
        west, south, east, north = rasterio.warp.transform_bounds(file.crs, 4326, *file.bounds)
    ring = [[west, south], [east, south], [east, north], [west, north], [west, south]]
    asset = {
        "href": str(path),
        "type": "image/tiff; application=geotiff",
        "roles": ["data"],
        "proj:shape": [rows, columns],
        "proj:transform": list(TRANSFORM)[:6],
    }
    return {
        "type": "Feature",
        "stac_version": "1.0.0",
        "stac_extensions": ["https://stac-extensions.github.io/projection/v1.1.0/schema.json"],
        "id": name,
        "bbox": [west, south, east, north],
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {"s2:product_type": "S2MSI2A", **properties, "datetime": time}
        | {"proj:epsg": 32633},
        "assets": {key: asset | ({"raster:bands": scaling} if scaling else {})},
        "links": [],
    }


def made_map(estimate, variance, transform=TRANSFORM, crs=32633, record=None, **layers):
    """A map with these values, and the attributes that ``predict`` would give it."""
    record = record or ErrorRecord(CALIBRATION, CORRELATION, Footprint(), {"target": "height"})
    variance = np.broadcast_to(variance, estimate.shape)
    values = {"height": estimate, "variance": variance, **layers}
    rasters = {name: raster(v.astype(np.float32), transform, crs) for name, v in values.items()}
    rasters["height"].attrs |= {"units": "m", "valid_min": 0.0}
    return xr.Dataset(rasters, attrs={"target": "height", "xchm_format": 1, **record.to_attrs()})


@contextmanager
def no_computing():
    def refuse(*_, **__):
        raise AssertionError("something was computed")

    with dask.config.set(scheduler=refuse):
        yield


def deviations(result, exact):
    """The difference in height, in units of σ."""
    return (abs(result["height"] - exact["height"]) / exact["variance"] ** 0.5).values


def assert_same_map(result, exact):
    """Within the budget of precision="exact"."""
    xr.testing.assert_equal(result["n_obs"], exact["n_obs"])
    xr.testing.assert_equal(result["unfamiliar"], exact["unfamiliar"])
    xr.testing.assert_equal(result["height"].isnull(), exact["height"].isnull())
    assert np.nanmax(deviations(result, exact)) < 1e-3
    xr.testing.assert_allclose(result["variance"], exact["variance"], rtol=1e-3)
