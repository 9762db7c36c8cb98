"""The loops behind `familiarity`. Each reads its input once, and without the GIL."""

import numpy as np

from xchm.compiled import kernel

_BLOCK = 512  # Cells that are worked on together, in the fastest cache.


@kernel
def average(pixels: np.ndarray, top: int, left: int, means: np.ndarray) -> None:
    """Over the seen pixels of cells of 4² px, the first of which starts at (-top, -left)."""
    dates, bands, height, width = pixels.shape
    rows, columns = means.shape[2:]
    sums, counts = np.zeros(4 * columns, np.int32), np.zeros((rows, columns), np.float32)
    inner, nothing = sums[left : left + width], np.zeros(width, pixels.dtype)
    for date in range(dates):
        for band in range(-1, bands):  # The first turn counts the pixels.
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
def keep_lowest(values: np.ndarray, ranked: np.ndarray) -> None:
    """Sort each column's lowest values into ``ranked``, which starts above them all."""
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
def log_densities(
    spectra: np.ndarray, peaks: np.ndarray, centres: np.ndarray, matrices: np.ndarray
) -> np.ndarray:
    """Of (band, cell), for each Gaussian. BLAS would start threads within a worker's."""
    bands, cells = spectra.shape
    result, white = np.zeros((len(peaks), cells)), np.zeros(_BLOCK)
    for start in range(0, cells, _BLOCK):
        for part in range(len(peaks)):
            total = result[part, start : start + _BLOCK]
            for column in range(bands):
                for band in range(bands):
                    weight, centre = matrices[part, band, column], centres[part, band]
                    if weight:  # Fitted matrices are triangular.
                        values = spectra[band, start : start + _BLOCK]
                        for i in range(len(values)):
                            white[i] += weight * (values[i] - centre)
                for i in range(len(total)):
                    total[i] += white[i] * white[i]
                    white[i] = 0
            for i in range(len(total)):
                total[i] = peaks[part] - 0.5 * total[i]
    return result
