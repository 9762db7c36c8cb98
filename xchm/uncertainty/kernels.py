"""The Numba loops of this package. They are in their own module as Numba is slow to import."""

import math

import numpy as np

from xchm.core.jit import kernel

Array = np.ndarray

_BLOCK = 512  # This many cells are processed together, so that they stay in the fastest cache.


@kernel
def average(pixels: Array, top: int, left: int, means: Array) -> None:
    """Average the seen pixels in cells of 4 by 4. The first cell starts at (-top, -left)."""
    dates, bands, height, width = pixels.shape
    rows, columns = means.shape[2:]
    sums, counts = np.zeros(4 * columns, np.int32), np.zeros((rows, columns), np.float32)
    inner, nothing = sums[left : left + width], np.zeros(width, pixels.dtype)
    for date in range(dates):
        for band in range(-1, bands):  # Band -1 counts the pixels that were seen.
            image = pixels[date, max(band, 0)]
            for row in range(rows):
                y = 4 * row - top
                a = image[y] if y >= 0 else nothing
                b = image[y + 1] if 0 <= y + 1 < height else nothing
                c = image[y + 2] if 0 <= y + 2 < height else nothing
                d = image[y + 3] if y + 3 < height else nothing
                if band < 0:
                    for x in range(width):
                        inner[x] = int(a[x] > 0) + int(b[x] > 0) + int(c[x] > 0) + int(d[x] > 0)
                else:
                    for x in range(width):
                        inner[x] = a[x] + b[x] + c[x] + d[x]
                seen = counts[row]
                into = seen if band < 0 else means[date, band, row]
                for i in range(columns):
                    j = 4 * i
                    into[i] = np.int32(sums[j] + sums[j + 1] + sums[j + 2] + sums[j + 3])
                if band >= 0:
                    for i in range(columns):
                        into[i] = into[i] / seen[i] if seen[i] > 0 else np.float32(np.inf)


@kernel
def keep_lowest(values: Array, ranked: Array) -> None:
    """Sort each column's lowest values into ``ranked``, which must start above all of them."""
    carried = np.empty(_BLOCK, values.dtype)
    for start in range(0, values.shape[1], _BLOCK):
        for date in range(len(values)):
            new = values[date, start : start + _BLOCK]
            for i in range(len(new)):
                carried[i] = new[i]
            for rank in range(min(date + 1, len(ranked))):
                held = ranked[rank, start : start + _BLOCK]
                for i in range(len(held)):
                    held[i], carried[i] = min(carried[i], held[i]), max(carried[i], held[i])


@kernel
def log_densities(spectra: Array, peaks: Array, centres: Array, matrices: Array) -> Array:
    """Give each Gaussian's log density for spectra (band, cell).

    It is a loop because BLAS would start more threads inside a worker's thread.
    """
    bands, cells = spectra.shape
    result, white = np.zeros((len(peaks), cells)), np.zeros(_BLOCK)
    for start in range(0, cells, _BLOCK):
        for component in range(len(peaks)):
            total = result[component, start : start + _BLOCK]
            for column in range(bands):
                for band in range(bands):
                    weight, centre = matrices[component, band, column], centres[component, band]
                    if weight:  # Fitted matrices are triangular.
                        values = spectra[band, start : start + _BLOCK]
                        for i in range(len(values)):
                            white[i] += weight * (values[i] - centre)
                for i in range(len(total)):
                    total[i] += white[i] * white[i]
                    white[i] = 0
            for i in range(len(total)):
                total[i] = peaks[component] - 0.5 * total[i]
    return result


@kernel
def add_terms(
    sums: Array, bins: Array, pixels: Array, knots: Array, factors: Array, floor: float
) -> None:
    """Add each pixel's terms to ``sums`` (bin, term), in the order of `metrics.TERMS`.

    ``pixels`` has the rows estimate, variance, label and flag. Each row of ``bins`` gives the
    pixels' bins in one binning, with -1 for none. ``factors`` (level, side, knot) are the
    intervals' bounds, in units of σ, at the estimates ``knots``.
    """
    terms = np.empty(sums.shape[1])
    levels = len(factors)
    for i in range(pixels.shape[1]):
        estimate, variance = np.float64(pixels[0, i]), np.float64(pixels[1, i])
        label, sigma = np.float64(pixels[2, i]), math.sqrt(variance)
        error = estimate - label
        z = error / sigma
        density = math.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        terms[0], terms[1], terms[2], terms[3] = 1, estimate, label, label * label
        terms[4], terms[5], terms[6], terms[7] = error, abs(error), error * error, sigma
        terms[8] = 0.5 * (math.log(2 * math.pi * variance) + z * z)
        terms[9] = sigma * (z * math.erf(z / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi))
        terms[10] = pixels[3, i]
        above = 0
        for knot in knots[:-1]:
            above += knot <= estimate
        below = max(above - 1, 0)
        gap = knots[above] - knots[below]
        share = min((estimate - knots[below]) / gap, 1.0) if gap else 0.0
        for level in range(levels):
            low = factors[level, 0, below] * (1 - share) + factors[level, 0, above] * share
            high = factors[level, 1, below] * (1 - share) + factors[level, 1, above] * share
            lower, upper = max(estimate + low * sigma, floor), max(estimate + high * sigma, floor)
            terms[11 + level] = (lower <= label) & (label <= upper)
            terms[11 + levels + level] = upper - lower
        for binning in range(len(bins)):
            row = bins[binning, i]
            if row >= 0:
                for term in range(len(terms)):
                    sums[row, term] += terms[term]


def sums_within(positions: Array, weights: Array, centres: Array, radii: Array) -> Array:
    """Sum ``weights`` (pixel, kind) within each radius of each centre, as (radius, centre, kind).

    A distance is rows plus columns. Turned by 45°, such a neighbourhood is a square, which is the
    difference of two half-open strips. For 12,000 centres among 300,000 pixels this takes 0.5 s of
    CPU time, and SciPy's ``KDTree.count_neighbors`` takes 28 s.

    >>> places = np.array([[0, 0], [1, 1], [0, 3]])
    >>> sums_within(places, np.ones((3, 1)), places[:1], np.arange(4)).ravel()
    array([1., 1., 2., 3.])
    """
    (u, v), (across, down) = ((p[:, 0] + p[:, 1], p[:, 0] - p[:, 1]) for p in (positions, centres))
    order, reach = np.argsort(u, kind="stable"), radii[:, None]
    levels, ranks = np.unique(v[order], return_inverse=True)
    ends, sides = (
        np.searchsorted(values, [middle - reach, middle + reach + 1]).reshape(2, -1)
        for values, middle in ((u[order], across), (levels, down))
    )
    queries = np.argsort(ends, None, kind="stable")
    sums = _sums_in_squares(ranks, weights[order], len(levels), ends, sides, queries)
    return sums.reshape(len(radii), len(centres), -1)


@kernel
def _sums_in_squares(
    ranks: Array, weights: Array, levels: int, ends: Array, sides: Array, queries: Array
) -> Array:
    """Add the pixels to a Fenwick tree one by one, and query it at both ends of each square."""
    squares, kinds = ends.shape[1], weights.shape[1]
    tree, sums, entered = np.zeros((levels + 1, kinds)), np.zeros((squares, kinds)), 0
    for query in queries:
        end, square = query // squares, query % squares
        while entered < ends[end, square]:
            node = ranks[entered] + 1
            while node <= levels:
                for kind in range(kinds):
                    tree[node, kind] += weights[entered, kind]
                node += node & -node
            entered += 1
        for side in range(2):
            node, sign = sides[side, square], 1.0 if side == end else -1.0
            while node:
                for kind in range(kinds):
                    sums[square, kind] += sign * tree[node, kind]
                node -= node & -node
    return sums
