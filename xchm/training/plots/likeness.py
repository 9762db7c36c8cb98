"""Give unlabelled tiles the values of the plots that look like them (the paper's section 3.4)."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import rankdata
from sklearn.manifold import TSNE

MOST_LABELS = 5000
_HALF_BATCH, _PERPLEXITY, _ITERATIONS = 75, 25, 400
_VALUE_BINS = 10

Array = np.ndarray
Generator = np.random.Generator


def pseudo_labels(
    labelled: Array, labels: Array, unlabelled: Array, trials: int, generator: Generator
) -> Array:
    """From the tiles' features to (unlabelled tile, target), NaN where no plot is alike."""
    half, spread, found = min(_HALF_BATCH, len(labelled)), np.nanstd(labels, 0) + 1e-12, []
    for start in range(0, len(unlabelled), half):
        chosen = generator.permutation(len(labelled))[:half]
        # The last batch is filled up from the first, so that all are alike in size.
        batch = unlabelled[np.arange(start, start + min(half, len(unlabelled))) % len(unlabelled)]
        points = np.concatenate([labelled[chosen], batch])
        tried = [_embed(points, labels[chosen] / spread, generator) for _ in range(trials)]
        ranks = rankdata([trial[1:] for trial in tried], axis=0).sum(1)
        found.append(lend(tried[ranks.argmin()][0], labels[chosen]))
    return np.concatenate(found)[: len(unlabelled)]


def _embed(points: Array, labels: Array, generator: Generator) -> tuple[Array, float, float]:
    """The points in the plane, the divergence, and the RMSE between labelled neighbours."""
    perplexity, seed = min(_PERPLEXITY, (len(points) - 1) / 3), generator.integers(2**31)
    tsne = TSNE(
        perplexity=perplexity,
        max_iter=_ITERATIONS,
        init="random",
        method="exact",
        random_state=seed,
    )
    plane = tsne.fit_transform(points)
    first, second = np.nonzero(np.isfinite(_near(plane)[: len(labels), : len(labels)]))
    squares = np.square(labels[first] - labels[second])
    squares = squares[np.isfinite(squares)]
    return plane, tsne.kl_divergence_, np.sqrt(squares.mean()) if len(squares) else np.inf


def _near(plane: Array) -> Array:
    """Distances, infinite from the mean distance to a nearest neighbour on."""
    distances = cdist(plane, plane)
    np.fill_diagonal(distances, np.inf)
    return np.where(distances < distances.min(1).mean(), distances, np.inf)


def lend(plane: Array, labels: Array) -> Array:
    """The labelled points come first. The others get their near ones' mean, by inverse distance."""
    weights = 1 / (_near(plane)[len(labels) :, : len(labels)] + 1e-9)
    totals = weights @ np.isfinite(labels)
    return weights @ np.nan_to_num(labels) / np.where(totals > 0, totals, np.nan)


def balance(labels: Array) -> Array:
    """Chances of being drawn that make each tenth of each target's range equally likely.

    >>> balance(np.array([[0.0], [0.0], [0.0], [9.0]])).round(2)
    array([0.17, 0.17, 0.17, 0.5 ])
    """
    chances = np.zeros(len(labels))
    for values in labels.T:
        if (known := np.isfinite(values)).any():
            bins = np.digitize(
                values[known], np.histogram_bin_edges(values[known], _VALUE_BINS)[1:-1]
            )
            chances[known] += 1 / np.bincount(bins)[bins] / len(np.unique(bins))
    return chances / (chances.sum() or 1)


def capped(labels: Array, generator: Generator) -> Array:
    """The numbers of at most `MOST_LABELS` tiles that got a label, rare values first."""
    known = np.flatnonzero(np.isfinite(labels).any(1))
    if len(known) <= MOST_LABELS:
        return known
    return generator.choice(known, MOST_LABELS, replace=False, p=balance(labels[known]))
