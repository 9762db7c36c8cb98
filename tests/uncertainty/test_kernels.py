"""The kernels outside the networks, against the same in plain NumPy or SciPy."""

import msgspec
import numpy as np
import pytest
from scipy.interpolate import LinearNDInterpolator
from scipy.spatial import KDTree
from scipy.special import logsumexp

from xchm.errors import CubeError
from xchm.imagery.compositing import fill_slot
from xchm.imagery.radiometry import SCALE, Radiometry, mosaic
from xchm.reference import lidar
from xchm.uncertainty import applicability, correlogram

BANDS, PASSES = ("B03", "B04", "B08"), [(2,), (0, 3), (1,)]
ZERO, SOME = np.zeros(4), np.array([0.0, 1000, 1000, 0])


def filled_by_numpy(values, radiometry, wanted):
    result, holes = np.zeros(values.shape[1:], np.int16), wanted.copy()
    for steps in PASSES:
        numbers = np.stack(
            [
                mosaic(radiometry.decode(values[step, i], band, step) for step in steps)
                for i, band in enumerate(BANDS)
            ]
        )
        valid = holes & np.isfinite(numbers).all(0) & numbers.any(0)
        result[:, valid] = np.rint(numbers[:, valid].clip(1, 32767))
        holes &= ~valid
    return result


@pytest.mark.parametrize(
    ("dtype", "radiometry"),
    [
        ("uint16", Radiometry(1, ZERO, SOME, {"B04": 1234})),
        (">i4", Radiometry(1, ZERO, SOME, {"B04": -1})),
        ("float32", Radiometry(SCALE, ZERO, ZERO, {"B08": 0.1234}, zero_is_valid=True)),
        ("float64", Radiometry(SCALE, SOME, SOME, {})),
    ],
)
def test_a_slot_is_filled_as_numpy_would(dtype, radiometry):
    generator, shape = np.random.default_rng(0), (4, 3, 40, 37)
    numbers = generator.uniform(1001, 9000, shape)
    odd = [0, 0.4, 1, 999, 1000, 1000.6, 1234, 32767, 33767.6, 40000, 65535]
    odd += [] if dtype == "uint16" else [-1, -999, -1000]
    odd += [np.nan, np.inf, -np.inf] if "float" in dtype else []
    spoilt = generator.random(shape) < np.linspace(-0.1, 0.3, 40)[:, None]
    numbers[spoilt] = generator.choice(odd, spoilt.sum())
    numbers[:, :, 5, :9] = radiometry.offset[:, None, None]  # Black in every band.
    values = (numbers / radiometry.gain).astype(dtype)
    wanted = np.ones(shape[2:], bool)
    wanted[2, 3:] = False
    expected = filled_by_numpy(values, radiometry, wanted)

    def fill(read, radiometry, into=None):
        into = np.zeros_like(expected) if into is None else into
        return fill_slot(into, BANDS, PASSES, read, radiometry, wanted)

    def stored(band, step):
        return values[step, BANDS.index(band)]

    window = np.zeros((3, 50, 50), np.int16)[:, 3:43, 4:41]
    for found in (
        fill(stored, radiometry),
        fill(lambda *which: np.asfortranarray(stored(*which)), radiometry, window),
        fill(lambda *which: radiometry.decode(stored(*which), *which), None),
    ):
        np.testing.assert_array_equal(found, expected)


def test_a_full_slot_reads_no_more_and_an_impossible_median_is_refused():
    values = {2: np.full((40, 40), 0.05, np.float32)}
    arguments = BANDS, PASSES, lambda _, step: values[step], Radiometry(SCALE, ZERO, ZERO, {})
    assert (fill_slot(np.zeros((3, 40, 40), np.int16), *arguments) == 500).all()
    for value, message in (500, "mixes digital numbers"), (-0.05, "came off twice"):
        values[2][:21] = value
        with pytest.raises(CubeError, match=message):
            fill_slot(np.zeros((3, 40, 40), np.int16), *arguments)


@pytest.mark.filterwarnings("ignore:(Mean of empty|All-NaN) slice")
@pytest.mark.parametrize(("dates", "corner"), [(1, (0, 0)), (6, (3, -2)), (13, (5, 7))])
def test_cells_are_described_as_numpy_would(dates, corner):
    generator, (top, left) = np.random.default_rng(0), np.remainder(corner, 4)
    pixels = generator.integers(1, 32767, (dates, 2, 13, 22), np.int16)
    pixels *= generator.random((dates, 1, 13, 22)) < np.linspace(-0.3, 1, 22)
    around = (0, 0), (0, 0), (top, -(top + 13) % 4), (left, -(left + 22) % 4)
    padded = np.pad(np.where(pixels, pixels, np.nan), around, constant_values=np.nan)
    means = np.nanmean(padded.reshape(dates, 2, 4, 4, -1, 4), (3, 5))
    quartiles = np.nanquantile(means, 0.25, 0)
    spectra, seen = applicability.describe(applicability.cell_means(pixels, corner))
    np.testing.assert_array_equal(seen, np.isfinite(quartiles[0]))
    np.testing.assert_allclose(spectra, np.log(np.nan_to_num(quartiles) + 100), 1e-6)


def test_the_mixtures_negative_log_density_equals_scipys():
    generator = np.random.default_rng(0)
    peaks, centres, matrices = (generator.normal(size=(3, *[2] * n)) for n in range(3))
    spectra = generator.normal(0, 20, (2, 700))
    known = applicability.Applicability(
        peaks.tolist(), centres.tolist(), matrices.reshape(3, 4).tolist(), (0.0,) * 100
    )
    assert list(msgspec.to_builtins(known)) == ["peaks", "centres", "whitening", "rarities"]
    white = (spectra.T - centres[:, None]) @ matrices
    expected = -logsumexp(peaks[:, None] - 0.5 * (white**2).sum(2), 0)
    np.testing.assert_allclose(known.negative_log_density(spectra), expected)


def test_errors_are_paired_as_a_list_of_all_pairs_would():
    generator = np.random.default_rng(0)
    positions, z = generator.integers(-400, 400, (900, 2)), generator.normal(size=900)
    positions[:300] //= 40
    positions[-100:] += 10**8
    distances = np.abs(positions[:, None] - positions).sum(2)
    edges = np.append(0, correlogram._DISTANCES) + 0.5
    pairs, products, squares = (
        np.histogram(distances, edges, weights=np.outer(*factors))[0]
        for factors in ((z**0, z**0), (z, z), (z**2, z**0))
    )
    found = correlogram._products(z, positions)
    np.testing.assert_array_equal(found[1], pairs)
    np.testing.assert_allclose(found[0], products * pairs / squares, 1e-6)


def test_the_terrain_is_triangulated_as_scipy_would():
    generator = np.random.default_rng(0)
    points = np.zeros(3000, lidar.RECORD)
    points["down"], points["across"] = places = generator.integers(-20, 180, (2, 3000))
    points["z"] = generator.uniform(0, 50, 3000)
    wanted = (np.hypot(*(places - 60)) > 45) & (places[0] < 140)
    ground = lidar._lowest(points[wanted], 0.5)
    known = np.stack([ground["down"], ground["across"]], 1)
    distance, nearest = KDTree(known).query(places.T)
    expected = LinearNDInterpolator(known, ground["z"])(places.T)
    expected = np.where(np.isnan(expected), ground["z"][nearest], expected)
    found, near = lidar._terrain(ground, points), distance < lidar.REACH - 2
    np.testing.assert_allclose(found[near], expected[near], atol=1e-9)
    assert np.isnan(found[distance > lidar.REACH]).all()
