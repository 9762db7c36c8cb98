"""Felzenszwalb and Huttenlocher's (2004) segmentation at several scales, and sums over segments.

It gives scikit-image's segments, from one sort of the edges for all scales.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xchm.compiled import kernel

Array = np.ndarray
_SMOOTHING = 0.8


def segment(image: Array, scales: Sequence[tuple[float, int]]) -> Array:
    """Labels (scale, y, x), each the flat index of one of its pixels.

    ``scales`` are pairs of scikit-image's ``scale`` and ``min_size``.
    """
    from scipy.ndimage import gaussian_filter

    edges = _edges(gaussian_filter(image, _SMOOTHING, output=np.float32))
    edges.sort()
    labels = np.empty((len(scales), image.size), np.int32)
    for out, (scale, smallest) in zip(labels, scales, strict=True):
        _merge(edges.view(np.uint32), edges.view(np.float32), image.shape[1], scale, smallest, out)
    return labels.reshape(-1, *image.shape)


@kernel
def _edges(image: Array) -> Array:
    """To eight neighbours. Positive floats sort as their bits do, so the cost is the high half."""
    height, width = image.shape
    edges, count = np.empty(4 * image.size, np.uint64), 0
    names, costs = edges.view(np.uint32), edges.view(np.float32)
    for y in range(height):
        for x in range(width):
            for way in range(4):
                row, column = (y + 1, x + way - 2) if way else (y, x + 1)
                if row < height and 0 <= column < width:
                    names[2 * count] = 4 * (y * width + x) + way
                    costs[2 * count + 1] = abs(image[row, column] - image[y, x])
                    count += 1
    return edges[:count]


@kernel
def _root(parents: Array, pixel: int) -> int:
    while parents[pixel] != pixel:
        parents[pixel] = parents[parents[pixel]]
        pixel = parents[pixel]
    return pixel


@kernel
def _merge(
    names: Array, costs: Array, width: int, scale: float, smallest: int, parents: Array
) -> None:
    sizes, limits = np.ones(len(parents), np.int32), np.full(len(parents), scale / 255)
    for pixel in range(len(parents)):
        parents[pixel] = pixel
    refused, count = np.empty((len(names) // 2, 2), np.int32), 0
    for edge in range(0, len(names), 2):
        pixel, way, cost = names[edge] // 4, names[edge] % 4, costs[edge + 1]
        a, b = _root(parents, pixel), _root(parents, pixel + (width + way - 2 if way else 1))
        if a != b and cost < min(limits[a], limits[b]):
            a = _join(parents, sizes, a, b)
            limits[a] = cost + scale / 255 / sizes[a]
        elif a != b and min(sizes[a], sizes[b]) < smallest:
            refused[count, 0], refused[count, 1] = a, b
            count += 1
    for edge in range(count):
        a, b = _root(parents, refused[edge, 0]), _root(parents, refused[edge, 1])
        if a != b and min(sizes[a], sizes[b]) < smallest:
            _join(parents, sizes, a, b)
    for pixel in range(len(parents)):
        parents[pixel] = _root(parents, pixel)


@kernel
def _join(parents: Array, sizes: Array, a: int, b: int) -> int:
    large, small = (a, b) if sizes[a] >= sizes[b] else (b, a)
    parents[small] = large
    sizes[large] += sizes[small]
    return large


@kernel
def measure(labels: Array, valid: Array, first: Array, second: Array) -> Array:
    """Each segment's valid area, its perimeter in pixel edges, and its sums of two images."""
    height, width = labels.shape
    rows, count = np.full(labels.size, -1, np.int32), 0
    sums = np.empty((labels.size, 4))
    for y in range(height):
        for x in range(width):
            if not valid[y, x]:
                continue
            label, sides = labels[y, x], 4
            if rows[label] < 0:
                rows[label] = count
                sums[count, 0] = sums[count, 1] = sums[count, 2] = sums[count, 3] = 0
                count += 1
            sides -= 2 * (x > 0 and labels[y, x - 1] == label and valid[y, x - 1])
            sides -= 2 * (y > 0 and labels[y - 1, x] == label and valid[y - 1, x])
            sums[rows[label], 0] += 1
            sums[rows[label], 1] += sides
            sums[rows[label], 2] += first[y, x]
            sums[rows[label], 3] += second[y, x]
    return sums[:count]
