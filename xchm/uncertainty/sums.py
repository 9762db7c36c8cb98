"""Add up, bin by bin, the terms that every score is made of."""

import math

import numpy as np

from xchm.compiled import kernel


@kernel
def add_terms(
    sums: np.ndarray,
    bins: np.ndarray,
    pixels: np.ndarray,
    knots: np.ndarray,
    factors: np.ndarray,
    floor: float,
) -> None:
    """Into ``sums`` (bin, term), in the order of `metrics.TERMS`.

    ``pixels`` has the rows estimate, variance, label and flag. Each row of ``bins`` is one way to
    sort them, with -1 for none. ``factors`` are (level, side, knot): bounds in σ at the
    estimates ``knots``.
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
        for way in range(len(bins)):
            row = bins[way, i]
            if row >= 0:
                for term in range(len(terms)):
                    sums[row, term] += terms[term]
