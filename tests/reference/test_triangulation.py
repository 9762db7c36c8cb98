"""The kernel that draws the terrain, against SciPy."""

import numpy as np
from scipy.interpolate import LinearNDInterpolator
from scipy.spatial import KDTree

from xchm.reference import lidar


def test_the_terrain_is_triangulated_as_scipy_would():
    generator = np.random.default_rng(0)
    points = np.zeros(3000, lidar.POINT_RECORD)
    points["down"], points["across"] = places = generator.integers(-20, 180, (2, 3000))
    points["z"] = generator.uniform(0, 50, 3000)
    wanted = (np.hypot(*(places - 60)) > 45) & (places[0] < 140)
    ground = lidar._lowest(points[wanted], 0.5)
    known = np.stack([ground["down"], ground["across"]], 1)
    distance, nearest = KDTree(known).query(places.T)
    expected = LinearNDInterpolator(known, ground["z"])(places.T)
    expected = np.where(np.isnan(expected), ground["z"][nearest], expected)
    found, near = lidar._terrain(ground, points), distance < lidar.GROUND_RADIUS - 2
    np.testing.assert_allclose(found[near], expected[near], atol=1e-9)
    assert np.isnan(found[distance > lidar.GROUND_RADIUS]).all()
