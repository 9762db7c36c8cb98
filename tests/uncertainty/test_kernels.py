"""The kernels of this package, against the same in plain NumPy or SciPy."""

import msgspec
import numpy as np
import pytest
from scipy.special import logsumexp

from xchm.uncertainty import applicability, correlogram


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
    spectra, seen = applicability.cell_spectra(applicability.cell_means(pixels, corner))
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
