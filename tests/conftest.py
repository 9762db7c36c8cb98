import os
from pathlib import Path

import pytest
import rioxarray  # noqa: F401
from hypothesis import settings

import xchm
from tests.helpers import random_model

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("XCHM_MODEL", None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
xchm.set_options(progress=False)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("XCHM_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set XCHM_TEST_DATA to the folder of real test data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def scene():
    cube, height = xchm.sample.forest((36, 44), dates=6, seed=1)
    return cube[["B03", "B04", "B08", "B11", "SCL"]], height


@pytest.fixture(scope="session")
def cube(scene):
    return scene[0]


@pytest.fixture(scope="session")
def model(cube):
    return random_model(cube)


@pytest.fixture(scope="session")
def expected(cube, model):
    return cube.chm.predict(model, precision="exact", chunks=999).compute()


@pytest.fixture(scope="session")
def trained():
    """A real fit, with a strip of imagery and heights that it has not seen."""
    cube, height = xchm.sample.forest(256, dates=6, seed=2)
    cube = cube[["B03", "B04", "B08", "B11"]]
    model = cube.chm.fit(height[:, :208], members=2, max_steps=60)
    return model, cube.isel(x=slice(216, None)), height[:, 216:]
