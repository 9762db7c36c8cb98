"""A model's area of applicability: whether imagery is like the imagery that it was trained on.

Each cell of 4 by 4 pixels is described by each band's lower quartile over the dates, which clouds
and snow don't change. A Gaussian mixture of the training cells gives the density of such a
spectrum. A single cell from another region often looks like a rare local field, so each cell's
neighbourhood is judged too.
"""

import warnings
from itertools import pairwise

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

CELL = 4  # A cell's side in pixels. `kernels.average` is written for this size.
_RADIUS = 5  # The neighbourhood's radius in cells.
HALO = (_RADIUS + 1) * CELL - 1
_HIGHEST_MEAN_PERCENTILE = 90  # A neighbourhood with a higher mean is unfamiliar.
_MARGIN_PER_BAND = 2.0  # How far one cell may lie beyond the highest percentile.
_LOG_OFFSET = 100  # It keeps noise in dark cells from growing under the logarithm.
_CELLS_PER_COMPONENT, _MOST_COMPONENTS, _NOISE = 150, 16, 3e-4
_PERCENTILES = np.arange(0.5, 100)


class Applicability(msgspec.Struct, frozen=True):
    """A Gaussian mixture of the training cells' spectra.

    Each component has the log of its peak density, a centre and a whitening matrix. ``percentiles``
    are the percentiles 0.5 to 99.5 of the training cells' negative log density.
    """

    peaks: tuple[float, ...]
    centres: tuple[tuple[float, ...], ...]
    whitening: tuple[tuple[float, ...], ...]
    percentiles: tuple[float, ...] = msgspec.field(name="rarities")

    def __post_init__(self) -> None:
        components, bands = len(self.peaks), len(self.centres[0]) if self.centres else 0
        sizes = [len(row) for row in (*self.centres, *self.whitening, self.percentiles)]
        expected = [bands] * components + [bands**2] * components + [100]
        if not 0 < components <= 64 or sizes != expected:
            raise ValueError("the familiar imagery's sizes don't agree")
        if any(a > b for a, b in pairwise(self.percentiles)):
            raise ValueError("the familiar imagery's percentiles (rarities) must rise")

    def negative_log_density(self, spectra: np.ndarray) -> np.ndarray:
        """Say how unusual each spectrum is. The bands lie along the first axis."""
        from xchm.uncertainty.kernels import log_densities

        flat = np.ascontiguousarray(spectra.reshape(len(spectra), -1), np.float64)
        matrices = np.reshape(self.whitening, (len(self.peaks), len(flat), -1))
        components = log_densities(flat, np.array(self.peaks), np.array(self.centres), matrices)
        top = components.max(0)
        return -np.reshape(top + np.log(np.exp(components - top).sum(0)), spectra.shape[1:])

    def unfamiliar_pixels(self, pixels: np.ndarray, corner: tuple[int, int]) -> np.ndarray:
        """Mark the unfamiliar pixels of an int16 array (date, band, y, x).

        ``corner`` is the first pixel's row and column in its CRS, which places the cells.
        """
        spectra, seen = cell_spectra(cell_means(pixels, corner))
        score = self.negative_log_density(spectra)
        ranks = np.searchsorted(self.percentiles, score) * seen
        in_unusual_area = _sums_around(ranks - _HIGHEST_MEAN_PERCENTILE * seen) > 0
        is_outlier = score > self.percentiles[-1] + _MARGIN_PER_BAND * len(spectra)
        rows, columns = cells_of(pixels.shape[2:], corner)
        return (is_outlier | in_unusual_area).take(columns, 1).take(rows, 0)


def fit_applicability(spectra: np.ndarray, cells: int) -> Applicability:
    """Fit the mixture to ``spectra`` (band, sample), which may show each of the ``cells`` often."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    components = int(np.clip(cells // _CELLS_PER_COMPONENT, 1, _MOST_COMPONENTS))
    mixture = GaussianMixture(components, reg_covar=_NOISE, max_iter=30, random_state=0)
    # On one thread, the model doesn't depend on the number of cores.
    with warnings.catch_warnings(), threadpool_limits(1):
        warnings.simplefilter("ignore", ConvergenceWarning)
        mixture.fit(np.tile(spectra.T, (2 if spectra.shape[1] < 2 else 1, 1)))
    matrices = mixture.precisions_cholesky_
    peaks = np.log(mixture.weights_) + np.log(matrices.diagonal(0, 1, 2)).sum(1)
    centres, whitening = (
        tuple(map(tuple, array.reshape(components, -1).round(5).tolist()))
        for array in (mixture.means_, matrices)
    )
    found = Applicability(tuple(peaks.round(5).tolist()), centres, whitening, (0.0,) * 100)
    percentiles = np.percentile(found.negative_log_density(spectra), _PERCENTILES).round(5)
    return msgspec.structs.replace(found, percentiles=tuple(percentiles.tolist()))


def cell_means(pixels: np.ndarray, corner: tuple[int, int]) -> np.ndarray:
    """Average each cell's pixels. A cell that was not seen is infinite, so that it sorts last."""
    from xchm.uncertainty.kernels import average

    (top, left), (height, width) = np.remainder(corner, CELL), pixels.shape[2:]
    rows, columns = -(-(top + height) // CELL), -(-(left + width) // CELL)
    means = np.empty((*pixels.shape[:2], rows, columns), np.float32)
    average(np.require(pixels, np.int16, ["C", "W"]), top, left, means)
    return means


def cells_of(shape: tuple[int, ...], corner: tuple[int, int]) -> list[np.ndarray]:
    """Give the cell that each row of pixels lies in, and the same for each column."""
    return [
        (np.arange(size) + start % CELL) // CELL for size, start in zip(shape, corner, strict=True)
    ]


def cell_spectra(means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn the cells' means (date, band, ...) into spectra (band, ...), and say which were seen."""
    from xchm.uncertainty.kernels import keep_lowest

    dates = np.isfinite(means[:, 0]).sum(0)
    rank = (dates - 1).clip(min=0) / 4
    ranked = np.full((len(means) // 4 + 2, *means.shape[1:]), np.inf, np.float32)
    # Floats that are not negative sort in the order of their bits, and integers compare faster.
    flat = (np.ascontiguousarray(a, np.float32).reshape(len(a), -1) for a in (means, ranked))
    keep_lowest(*(array.view(np.int32) for array in flat))
    low, high = (
        np.where(dates > 0, np.take_along_axis(ranked, f(rank).astype(int)[None, None], 0)[0], 0)
        for f in (np.floor, np.ceil)
    )
    return np.log(low + (high - low) * (rank % 1) + _LOG_OFFSET), dates > 0


def _sums_around(values: np.ndarray) -> np.ndarray:
    """Sum the values in each cell's neighbourhood."""
    table, side = np.pad(values, (_RADIUS + 1, _RADIUS)).cumsum(0).cumsum(1), 2 * _RADIUS + 1
    strips = table[side:] - table[:-side]
    return strips[:, side:] - strips[:, :-side]
