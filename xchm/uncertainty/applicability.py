"""Whether imagery is like that which a model was trained on.

A cell of 4² px is described by each band's lower quartile over the dates, which clouds and snow
leave alone. A Gaussian mixture of the training cells says how rare that is. Single cells of a
foreign land often pass for a rare local field, so their neighbourhood is judged too.
"""

import warnings
from itertools import pairwise

import msgspec
import numpy as np

CELL = 4  # `cells.average` is written for this size.
_REACH = 5  # In cells.
HALO = (_REACH + 1) * CELL - 1
_RARE_AROUND = 90  # The neighbourhood's mean percentile of negative_log_density.
_FAR = 2.0  # For each band, how far past the training cells' rarest one cell may lie.
_DARK = 100
_CELLS_A_PART, _MOST_PARTS, _NOISE = 150, 16, 3e-4
_PERCENTILES = np.arange(0.5, 100)


class Applicability(msgspec.Struct, frozen=True):
    """A row for each Gaussian: the log of its peak, its centre, and its whitening matrix.

    ``rarities`` are percentiles 0.5 to 99.5 of the training cells' negative log density.
    """

    peaks: tuple[float, ...]
    centres: tuple[tuple[float, ...], ...]
    whitening: tuple[tuple[float, ...], ...]
    rarities: tuple[float, ...]

    def __post_init__(self) -> None:
        parts, bands = len(self.peaks), len(self.centres[0]) if self.centres else 0
        sizes = [len(row) for row in (*self.centres, *self.whitening, self.rarities)]
        if not 0 < parts <= 64 or sizes != [bands] * parts + [bands**2] * parts + [100]:
            raise ValueError("the familiar imagery's sizes don't agree")
        if any(a > b for a, b in pairwise(self.rarities)):
            raise ValueError("the familiar imagery's rarities must rise")

    def negative_log_density(self, spectra: np.ndarray) -> np.ndarray:
        """Of (band, ...)."""
        from xchm.uncertainty.kernels import log_densities

        flat = np.ascontiguousarray(spectra.reshape(len(spectra), -1), np.float64)
        matrices = np.reshape(self.whitening, (len(self.peaks), len(flat), -1))
        parts = log_densities(flat, np.array(self.peaks), np.array(self.centres), matrices)
        top = parts.max(0)
        return -np.reshape(top + np.log(np.exp(parts - top).sum(0)), spectra.shape[1:])

    def flags(self, pixels: np.ndarray, corner: tuple[int, int]) -> np.ndarray:
        """For int16 (date, band, y, x), whose first pixel has this row and column in its CRS."""
        spectra, seen = describe(cell_means(pixels, corner))
        negative_log_density = self.negative_log_density(spectra)
        percentiles = np.searchsorted(self.rarities, negative_log_density) * seen
        rare_around = _sums_around(percentiles - _RARE_AROUND * seen) > 0
        far = negative_log_density > self.rarities[-1] + _FAR * len(spectra)
        rows, columns = cells_of(pixels.shape[2:], corner)
        return (far | rare_around).take(columns, 1).take(rows, 0)


def _sums_around(values: np.ndarray) -> np.ndarray:
    table, side = np.pad(values, (_REACH + 1, _REACH)).cumsum(0).cumsum(1), 2 * _REACH + 1
    strips = table[side:] - table[:-side]
    return strips[:, side:] - strips[:, :-side]


def cells_of(shape: tuple[int, ...], corner: tuple[int, int]) -> list[np.ndarray]:
    """Each row's cell, and each column's."""
    return [
        (np.arange(size) + start % CELL) // CELL for size, start in zip(shape, corner, strict=True)
    ]


def cell_means(pixels: np.ndarray, corner: tuple[int, int]) -> np.ndarray:
    """Infinite where a cell was not seen, so that it sorts last."""
    from xchm.uncertainty.kernels import average

    (top, left), (height, width) = np.remainder(corner, CELL), pixels.shape[2:]
    rows, columns = -(-(top + height) // CELL), -(-(left + width) // CELL)
    means = np.empty((*pixels.shape[:2], rows, columns), np.float32)
    average(np.require(pixels, np.int16, ["C", "W"]), top, left, means)
    return means


def describe(means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cells' (band, ...) and whether they were seen, from their means (date, band, ...)."""
    from xchm.uncertainty.kernels import keep_lowest

    dates = np.isfinite(means[:, 0]).sum(0)
    rank = (dates - 1).clip(min=0) / 4
    ranked = np.full((len(means) // 4 + 2, *means.shape[1:]), np.inf, np.float32)
    # Floats that are not negative rank as their bits do, and integers compare faster.
    flat = (np.ascontiguousarray(a, np.float32).reshape(len(a), -1) for a in (means, ranked))
    keep_lowest(*(array.view(np.int32) for array in flat))
    low, high = (
        np.where(dates > 0, np.take_along_axis(ranked, f(rank).astype(int)[None, None], 0)[0], 0)
        for f in (np.floor, np.ceil)
    )
    return np.log(low + (high - low) * (rank % 1) + _DARK), dates > 0


def fit_applicability(spectra: np.ndarray, cells: int) -> Applicability:
    """``spectra`` (band, sample) may show each of the ``cells`` several times."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture
    from threadpoolctl import threadpool_limits

    parts = int(np.clip(cells // _CELLS_A_PART, 1, _MOST_PARTS))
    mixture = GaussianMixture(parts, reg_covar=_NOISE, max_iter=30, random_state=0)
    # On one thread, the model doesn't depend on the number of cores.
    with warnings.catch_warnings(), threadpool_limits(1):
        warnings.simplefilter("ignore", ConvergenceWarning)
        mixture.fit(np.tile(spectra.T, (2 if spectra.shape[1] < 2 else 1, 1)))
    matrices = mixture.precisions_cholesky_
    peaks = np.log(mixture.weights_) + np.log(matrices.diagonal(0, 1, 2)).sum(1)
    rows = (
        tuple(map(tuple, a.reshape(parts, -1).round(5).tolist()))
        for a in (mixture.means_, matrices)
    )
    found = Applicability(tuple(peaks.round(5).tolist()), next(rows), next(rows), (0.0,) * 100)
    rarities = np.percentile(found.negative_log_density(spectra), _PERCENTILES).round(5)
    return msgspec.structs.replace(found, rarities=tuple(rarities.tolist()))
