"""What the random forest reads: the paper's 40 features of segments, and ours.

A tile is described by sums over each of its quarters. Windows that overlap by half share their
quarters, so a map looks at each pixel once, and gets just what a plot in that place would.

It gives scikit-image's segments, from one sort of the edges for all scales.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xchm.core.jit import kernel

Array = np.ndarray
_PAPER_SCALES = (20.0, 50), (200.0, 100)
_NDVI_LEVELS = 0.3, 0.4, 0.5
_SHADOW = 0.1
_BINS, _QUANTILES = 128, np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_TINY = np.float32(1e-4)
_SMOOTHING = 0.8


class Features:
    def __init__(self, bands: Sequence[str], side: int, levels: Sequence[float]) -> None:
        self.bands, self.area, self.levels = bands, side**2, np.array(levels)
        # The paper's segments suit its 3 mm pixels. These suit the plot, whatever its pixels.
        own = [(self.area / share, max(self.area // (4 * share), 2)) for share in (100, 25)]
        self.scales = [*_PAPER_SCALES, *((min(scale, 1000.0) / 4, size) for scale, size in own)]
        self.lags = np.unique(np.maximum([1, side // 16, side // 8, side // 4], 1))

    def sums(self, quarter: Array) -> Array:
        layers = _layers(quarter, self.bands)
        valid = np.isfinite(layers[0])
        labels = segment(np.where(valid, layers[0], np.float32(-1)), self.scales)
        classes = [_classify(measure(one, valid, *layers[:2]), self.levels) for one in labels]
        return np.concatenate([[valid.sum()], *classes, *_colours(layers, valid, self.lags)])

    def finish(self, sums: Array) -> Array:
        """From (tile, sum) to (tile, feature). The first 40 are the paper's."""
        layers, scales, count = 2 + 2 * len(self.bands), len(self.scales), len(sums)
        edges = np.cumsum([1, 20 * scales, 3 * layers, layers * _BINS])
        pixels, classes, powers, histograms, steps = np.split(sums, edges, 1)
        pixels = pixels.clip(min=1)

        classes = classes.reshape(count, scales, 20)
        shadow, segments = (classes[..., i] / pixels for i in (0, 1))
        plants = classes[..., 2:].reshape(count, scales, 3, 6)
        cover, soil = (plants[..., i] / pixels[..., None] for i in (0, 1))
        area, area2, shape, shape2 = (
            plants[..., i] / plants[..., 2].clip(min=1) for i in (0, 3, 4, 5)
        )
        by_level = np.stack(
            [cover, soil, area, _spread(area, area2), shape, _spread(shape, shape2)], -1
        )
        by_scale = np.dstack([shadow, segments * self.area, by_level.reshape(count, scales, -1)])

        mean, second, third = np.split(powers / pixels, 3, 1)
        spread = _spread(mean, second)
        skew = (third - 3 * mean * spread**2 - mean**3) / (spread + 1e-3) ** 3
        quantiles = _quantiles(histograms.reshape(count, layers, _BINS))
        steps = steps.reshape(count, len(self.lags), -1)
        roughness = steps[..., 1:] / steps[..., :1].clip(min=1)
        parts = by_scale, mean, spread, skew, quantiles, roughness
        return np.hstack([part.reshape(count, -1) for part in parts]).astype(np.float32)


def plant_levels(tiles: Array, bands: Sequence[str]) -> tuple[float, ...]:
    """The index's thresholds. Greenness depends on the camera, so its are the tiles' quartiles."""
    if "nir" in bands:
        return _NDVI_LEVELS
    stride = max(tiles.shape[-1] // 32, 1)
    index = _layers(tiles[..., ::stride, ::stride].swapaxes(0, 1), bands)[0]
    return tuple(np.nanquantile(index, [0.25, 0.5, 0.75]).tolist())


def _layers(image: Array, bands: Sequence[str]) -> Array:
    """The vegetation index, the visible brightness, the bands, and their shares."""
    band, total = dict(zip(bands, image, strict=True)), image.sum(0) + _TINY
    if "nir" in band:
        index = (band["nir"] - band["red"]) / (band["nir"] + band["red"] + _TINY)
        light = (total - band["nir"]) / (len(band) - 1)
    else:  # Excess green, as a share of the brightness.
        index, light = (2 * band["green"] - band["red"] - band["blue"]) / total, total / 3
    return np.concatenate([[index, light], image, image / total])


def _spread(mean: Array, mean_square: Array) -> Array:
    return np.sqrt((mean_square - mean**2).clip(min=0))


def _quantiles(histograms: Array) -> Array:
    """In bins, between which they are interpolated."""
    below = histograms.cumsum(-1)
    wanted = below[..., -1:] * _QUANTILES
    place = (below[..., None, :] < wanted[..., None]).sum(-1)
    upto, own = (np.take_along_axis(counts, place, -1) for counts in (below, histograms))
    return place + 1 - (upto - wanted) / own.clip(min=1)


@kernel
def _classify(segments: Array, levels: Array) -> Array:
    """Shadow and segments; then by level: plants, soil, plant segments, and their moments."""
    sums = np.zeros(2 + 6 * len(levels))
    for row in range(len(segments)):
        area, shape = segments[row, 0], segments[row, 1] / (4 * np.sqrt(segments[row, 0]))
        sums[1] += 1
        if segments[row, 3] < _SHADOW * area:
            sums[0] += area
            continue
        for i in range(len(levels)):
            own = sums[2 + 6 * i :]
            if segments[row, 2] > levels[i] * area:
                own[0] += area
                own[2] += 1
                own[3] += area * area
                own[4] += shape
                own[5] += shape * shape
            else:
                own[1] += area
    return sums


@kernel
def _colours(layers: Array, valid: Array, lags: Array) -> tuple[Array, Array, Array]:
    """Sums of three powers, histograms, and the index's and brightness's steps over each lag."""
    count, height, width = layers.shape
    powers, histograms = np.zeros((3, count)), np.zeros((count, _BINS))
    for layer in range(count):
        low = 0.0 if layer else -1.0
        first = second = third = 0.0
        for y in range(height):
            for x in range(width):
                if valid[y, x]:
                    value = np.float64(layers[layer, y, x])
                    first, second, third = first + value, second + value**2, third + value**3
                    place = int((value - low) * (_BINS / (1 - low)))
                    histograms[layer, min(max(place, 0), _BINS - 1)] += 1
        powers[0, layer], powers[1, layer], powers[2, layer] = first, second, third
    steps = np.zeros((len(lags), 3))
    for i, lag in enumerate(lags):
        pairs = index = light = 0.0
        for y in range(height - lag):
            for x in range(width - lag):
                for row, column in (y + lag, x), (y, x + lag):
                    if valid[y, x] and valid[row, column]:
                        pairs += 1
                        index += abs(layers[0, row, column] - layers[0, y, x])
                        light += abs(layers[1, row, column] - layers[1, y, x])
        steps[i, 0], steps[i, 1], steps[i, 2] = pairs, index, light
    return powers.ravel(), histograms.ravel(), steps.ravel()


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
def _root(parents: Array, pixel: int) -> int:
    while parents[pixel] != pixel:
        parents[pixel] = parents[parents[pixel]]
        pixel = parents[pixel]
    return pixel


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
