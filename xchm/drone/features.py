"""Compute the features that the random forest reads: the paper's 40 of segments, and ours.

A tile is described by sums over each of its quarters. Windows that overlap by half share their
quarters, so a map reads each pixel once, and still gets exactly what a plot in that place would.

The segmentation is Felzenszwalb's. It gives the same segments as scikit-image, but sorts the edges
only once for all scales.
"""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter

from xchm.core.jit import kernel

Array = np.ndarray

_PAPER_SCALES = (20.0, 50), (200.0, 100)  # Each is scikit-image's scale and min_size.
_SMOOTHING = 0.8  # The sigma of the blur before segmentation, as in scikit-image.
_NDVI_LEVELS = 0.3, 0.4, 0.5  # A segment above such a threshold counts as a plant.
_SHADOW = 0.1  # A segment below this brightness counts as shadow.
_BINS, _QUANTILES = 128, np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_TINY = np.float32(1e-4)


class FeatureExtractor:
    """Computes the features of tiles of ``side`` pixels. ``levels`` come from `plant_levels`."""

    def __init__(self, bands: Sequence[str], side: int, levels: Sequence[float]) -> None:
        self.bands, self.area, self.levels = bands, side**2, np.array(levels)
        # The paper's segments suit its 3 mm pixels. These suit the plot, whatever its pixels.
        own = [(self.area / share, max(self.area // (4 * share), 2)) for share in (100, 25)]
        self.scales = [*_PAPER_SCALES, *((min(scale, 1000.0) / 4, size) for scale, size in own)]
        self.lags = np.unique(np.maximum([1, side // 16, side // 8, side // 4], 1))

    def sums(self, quarter: Array) -> Array:
        """Reduce a quarter of a tile to sums, which can be added to those of other quarters."""
        layers = _layers(quarter, self.bands)
        index, brightness, *_ = layers
        valid = np.isfinite(index)
        labels = segment(np.where(valid, index, np.float32(-1)), self.scales)
        segments = (_segment_sums(one, valid, index, brightness) for one in labels)
        classes = [_class_sums(sums, self.levels) for sums in segments]
        return np.concatenate([[valid.sum()], *classes, *_colour_sums(layers, valid, self.lags)])

    def from_sums(self, sums: Array) -> Array:
        """Convert (tile, sum) to (tile, feature). The first 40 features are the paper's."""
        layers, scales, count = 2 + 2 * len(self.bands), len(self.scales), len(sums)
        edges = np.cumsum([1, 20 * scales, 3 * layers, layers * _BINS])
        pixels, classes, powers, histograms, differences = np.split(sums, edges, 1)
        pixels = pixels.clip(min=1)

        classes = classes.reshape(count, scales, 20)
        shadow, segments = (classes[..., i] / pixels for i in (0, 1))
        plants = classes[..., 2:].reshape(count, scales, 3, 6)
        cover, soil = (plants[..., i] / pixels[..., None] for i in (0, 1))
        means = plants / plants[..., 2:3].clip(min=1)  # Per plant segment.
        area, area2, shape, shape2 = (means[..., i] for i in (0, 3, 4, 5))
        moments = area, _deviation(area, area2), shape, _deviation(shape, shape2)
        by_level = np.stack([cover, soil, *moments], -1)
        by_scale = np.dstack([shadow, segments * self.area, by_level.reshape(count, scales, -1)])

        mean, second, third = np.split(powers / pixels, 3, 1)
        deviation = _deviation(mean, second)
        skew = (third - 3 * mean * deviation**2 - mean**3) / (deviation + 1e-3) ** 3
        quantiles = _quantiles(histograms.reshape(count, layers, _BINS))
        differences = differences.reshape(count, len(self.lags), -1)
        roughness = differences[..., 1:] / differences[..., :1].clip(min=1)
        parts = by_scale, mean, deviation, skew, quantiles, roughness
        return np.hstack([part.reshape(count, -1) for part in parts]).astype(np.float32)


def plant_levels(tiles: Array, bands: Sequence[str]) -> tuple[float, ...]:
    """Choose three thresholds of the vegetation index, above which a segment is a plant.

    Without near infrared, the index depends on the camera, so its quartiles in the tiles are used.
    """
    if "nir" in bands:
        return _NDVI_LEVELS
    stride = max(tiles.shape[-1] // 32, 1)
    index = _layers(tiles[..., ::stride, ::stride].swapaxes(0, 1), bands)[0]
    return tuple(np.nanquantile(index, [0.25, 0.5, 0.75]).tolist())


def _layers(image: Array, bands: Sequence[str]) -> Array:
    """Stack the vegetation index, the visible brightness, the bands, and each band's share."""
    band, total = dict(zip(bands, image, strict=True)), image.sum(0) + _TINY
    if "nir" in band:
        index = (band["nir"] - band["red"]) / (band["nir"] + band["red"] + _TINY)
        brightness = (total - band["nir"]) / (len(band) - 1)
    else:  # Excess green, as a share of the brightness.
        index, brightness = (2 * band["green"] - band["red"] - band["blue"]) / total, total / 3
    return np.concatenate([[index, brightness], image, image / total])


def _deviation(mean: Array, mean_square: Array) -> Array:
    return np.sqrt((mean_square - mean**2).clip(min=0))


def _quantiles(histograms: Array) -> Array:
    """Interpolate quantiles from histograms. The result is in units of bins."""
    below = histograms.cumsum(-1)
    wanted = below[..., -1:] * _QUANTILES
    position = (below[..., None, :] < wanted[..., None]).sum(-1)
    upto, own = (np.take_along_axis(counts, position, -1) for counts in (below, histograms))
    return position + 1 - (upto - wanted) / own.clip(min=1)


@kernel
def _class_sums(segments: Array, levels: Array) -> Array:
    """Sum the segments by class: shadow, plant or soil.

    The result holds the area of shadow and the number of segments. For each level there follow the
    area of plants, the area of soil, the number of plant segments, and the sums of their squared
    area, their shape index and its square.
    """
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
def _colour_sums(layers: Array, valid: Array, lags: Array) -> tuple[Array, Array, Array]:
    """Return each layer's sums of three powers and its histogram, and the sums for roughness.

    Roughness is how much the vegetation index and the brightness differ over each lag.
    """
    count, height, width = layers.shape
    powers, histograms = np.zeros((3, count)), np.zeros((count, _BINS))
    for layer in range(count):
        low = -1.0 if layer == 0 else 0.0  # Only the vegetation index can be negative.
        first = second = third = 0.0
        for y in range(height):
            for x in range(width):
                if valid[y, x]:
                    value = np.float64(layers[layer, y, x])
                    first, second, third = first + value, second + value**2, third + value**3
                    position = int((value - low) * (_BINS / (1 - low)))
                    histograms[layer, min(max(position, 0), _BINS - 1)] += 1
        powers[0, layer], powers[1, layer], powers[2, layer] = first, second, third
    differences = np.zeros((len(lags), 3))
    for i, lag in enumerate(lags):
        pairs = index = brightness = 0.0
        for y in range(height - lag):
            for x in range(width - lag):
                for row, column in (y + lag, x), (y, x + lag):
                    if valid[y, x] and valid[row, column]:
                        pairs += 1
                        index += abs(layers[0, row, column] - layers[0, y, x])
                        brightness += abs(layers[1, row, column] - layers[1, y, x])
        differences[i, 0], differences[i, 1], differences[i, 2] = pairs, index, brightness
    return powers.ravel(), histograms.ravel(), differences.ravel()


def segment(image: Array, scales: Sequence[tuple[float, int]]) -> Array:
    """Segment an image into labels (scale, y, x). A label is the flat index of a pixel in it.

    ``scales`` are pairs of scikit-image's ``scale`` and ``min_size``.
    """
    edges = _edges(gaussian_filter(image, _SMOOTHING, output=np.float32))
    edges.sort()
    labels = np.empty((len(scales), image.size), np.int32)
    for out, (scale, smallest) in zip(labels, scales, strict=True):
        _merge(edges.view(np.uint32), edges.view(np.float32), image.shape[1], scale, smallest, out)
    return labels.reshape(-1, *image.shape)


@kernel
def _edges(image: Array) -> Array:
    """List the edges between each pixel and its eight neighbours, as 64-bit numbers.

    The high half is the cost, as positive floats sort like their bits. The low half is a code for
    the pixel and the direction.
    """
    height, width = image.shape
    edges, count = np.empty(4 * image.size, np.uint64), 0
    codes, costs = edges.view(np.uint32), edges.view(np.float32)
    for y in range(height):
        for x in range(width):
            for direction in range(4):
                row, column = (y + 1, x + direction - 2) if direction else (y, x + 1)
                if row < height and 0 <= column < width:
                    codes[2 * count] = 4 * (y * width + x) + direction
                    costs[2 * count + 1] = abs(image[row, column] - image[y, x])
                    count += 1
    return edges[:count]


@kernel
def _merge(
    codes: Array, costs: Array, width: int, scale: float, smallest: int, parents: Array
) -> None:
    """Join segments along the sorted edges, absorb the small ones, and label in ``parents``."""
    sizes, limits = np.ones(len(parents), np.int32), np.full(len(parents), scale / 255)
    for pixel in range(len(parents)):
        parents[pixel] = pixel
    too_small, count = np.empty((len(codes) // 2, 2), np.int32), 0
    for edge in range(0, len(codes), 2):
        pixel, direction, cost = codes[edge] // 4, codes[edge] % 4, costs[edge + 1]
        neighbour = pixel + (width + direction - 2 if direction else 1)
        a, b = _root(parents, pixel), _root(parents, neighbour)
        if a != b and cost < min(limits[a], limits[b]):
            a = _join(parents, sizes, a, b)
            limits[a] = cost + scale / 255 / sizes[a]
        elif a != b and min(sizes[a], sizes[b]) < smallest:
            too_small[count, 0], too_small[count, 1] = a, b
            count += 1
    for edge in range(count):
        a, b = _root(parents, too_small[edge, 0]), _root(parents, too_small[edge, 1])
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
def _segment_sums(labels: Array, valid: Array, first: Array, second: Array) -> Array:
    """Return each segment's valid area, its perimeter in pixels, and its sums of two images."""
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
