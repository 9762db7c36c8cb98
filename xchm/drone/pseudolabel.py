"""Model C of Kröber et al. (2023): a pretrained EfficientNet-b0, trained with pseudo-labels.

An unlabelled tile gets a pseudo-label from the plots that lie near it in a t-SNE embedding.
"""

import copy
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.stats import rankdata
from sklearn.manifold import TSNE
from torch import nn

from xchm.core.remote import redact
from xchm.drone import regressors
from xchm.drone.methods import Fitted, PlotSettings
from xchm.drone.plot_dataset import PlotDataset, PlotSplit, UnlabelledTiles
from xchm.drone.regressors import BACKBONE, BATCH, Examples, image_network, require
from xchm.engines.devices import exclusive
from xchm.errors import ModelError

_EMBEDDER = "resnet18.a1_in1k"  # Its features say which tiles look alike.
_UNLABELLED_TILES, _HEAD_EXAMPLES, _EPOCHS = 10_000, 512, 3
_PLOTS_SHARE = 0.5  # This share of each batch are real plots.
_TRUNK_RATES = {"adam": 5e-5, "sgd": 1e-3}

_MOST_LABELS = 5000
_HALF_BATCH, _PERPLEXITY = 75, 25  # For t-SNE.
_TSNE_OPTIONS = {"max_iter": 400, "init": "random", "method": "exact"}
_VALUE_BINS = 10

Array = np.ndarray
Generator = np.random.Generator


class PseudolabelLearner:
    """Embeds all tiles once, and then gives pseudo-labels and trains a network for each split."""

    def __init__(self, dataset: PlotDataset, settings: PlotSettings) -> None:
        self.dataset, self.settings = dataset, settings
        with regressors.seeded(settings.seed):
            embedder = _pretrained(_EMBEDDER, len(dataset.bands), settings.pretrained)
            trunk = _pretrained(BACKBONE, len(dataset.bands), settings.pretrained)
        self.start = regressors.new_regressor("pseudolabel", dataset, settings, trunk)
        most = settings.unlabelled or _UNLABELLED_TILES
        self.unlabelled = UnlabelledTiles(dataset, most, settings.seed)
        embedder = nn.Sequential(embedder, nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
        embedder.to(self.start.limits.device)
        with exclusive(self.start.limits.device):
            self.plot_features = self.start.run_layers(embedder, dataset.tiles).cpu().numpy()
            self.tile_features: dict[int, Array] = {}
            for batch in _batches(self.unlabelled.numbers):
                features = self.start.run_layers(embedder, self.unlabelled.read(batch))
                self.tile_features |= zip(batch.tolist(), features.cpu().numpy(), strict=True)

    def __call__(self, split: PlotSplit) -> Fitted:
        dataset, settings = self.dataset, self.settings
        generator = np.random.default_rng(settings.seed)
        numbers, plots = self.unlabelled.allowed(split), np.flatnonzero(split.training)
        features = np.array([self.tile_features[number] for number in numbers])
        labelled, real = self.plot_features[plots], dataset.labels[plots]
        pseudo = pseudo_labels(labelled, real, features, settings.trials, generator)
        kept = subsample(pseudo, generator)
        numbers, pseudo = numbers[kept], pseudo[kept]
        # The examples are numbered with the plots first, and the pseudo-labelled tiles after them.
        labels = np.concatenate([real, pseudo])
        per_plot = np.full(len(plots), _PLOTS_SHARE / len(plots))
        weights = np.append(per_plot, (1 - _PLOTS_SHARE) * _balanced_weights(pseudo))
        weights /= weights.sum()

        def tile(example: int) -> Array:
            if example < len(plots):
                return dataset.tiles[plots[example]]
            return self.unlabelled.read([numbers[example - len(plots)]])[0]

        def tiles(drawn: Array) -> Array:
            return np.stack([tile(example) for example in drawn])

        network = copy.deepcopy(self.start)
        regressors.set_limits(network, dataset, split)
        held_tiles, held_labels = dataset.tiles[split.validation], dataset.labels[split.validation]
        with exclusive(network.limits.device):
            # First the head is tuned on a sample, and then the whole network is trained.
            some = generator.choice(len(labels), min(len(labels), _HEAD_EXAMPLES), False, weights)
            maps = torch.cat([network.run_layers(network.trunk, tiles(b)) for b in _batches(some)])
            sample = Examples(lambda i: maps[i], labels[some], weights[some] / weights[some].sum())
            validation = regressors.feature_examples(network, held_tiles, held_labels)
            chosen = regressors.tune_head(network, sample, validation, settings)
            regressors.train(
                nn.Sequential(network.trunk, network.head),
                network.limits,
                Examples(lambda drawn: network.prepare(tiles(drawn)), labels, weights),
                Examples(lambda drawn: network.prepare(held_tiles[drawn]), held_labels),
                chosen | {"rate": _TRUNK_RATES[chosen["optimizer"]]},
                settings.max_steps or math.ceil(_EPOCHS * len(labels) / BATCH),
                settings.seed,
            )
        return regressors.fitted_from(network, dataset, chosen | {"pseudo_labels": len(pseudo)})


def _batches(numbers: Array) -> list[Array]:
    return [numbers[start : start + BATCH] for start in range(0, len(numbers), BATCH)]


def _pretrained(name: str, bands: int, folder: Any) -> nn.Module:
    """Load a pretrained network. Only safetensors are read, as other checkpoints are pickles."""
    require("timm")
    fix = f"Pass pretrained=, a folder with {name}.safetensors or {name}/model.safetensors."
    if folder is None:
        try:
            path = require("huggingface_hub").hf_hub_download(f"timm/{name}", "model.safetensors")
        except OSError as error:
            raise ModelError(f"Can't download timm/{name} ({redact(error)}). {fix}") from None
    else:
        files = f"{name}.safetensors", f"{name}/model.safetensors"
        paths = (Path(folder, file).expanduser() for file in files)
        if not (path := next((str(found) for found in paths if found.is_file()), None)):
            raise ModelError(f"{folder} lacks timm's {name}. {fix}")
    try:
        return image_network(name, bands, pretrained=True, pretrained_cfg_overlay={"file": path})
    except Exception as error:
        cause = str(error)[:200]
        raise ModelError(f"{path} does not hold timm's {name} ({cause}). {fix}") from None


def pseudo_labels(
    labelled: Array, labels: Array, unlabelled: Array, trials: int, generator: Generator
) -> Array:
    """Turn the tiles' features into (unlabelled tile, target), with NaN where no plot is alike.

    Each batch is embedded ``trials`` times, and the run whose two errors rank best is used.
    """
    half, spread, found = min(_HALF_BATCH, len(labelled)), np.nanstd(labels, 0) + 1e-12, []
    for start in range(0, len(unlabelled), half):
        chosen = generator.permutation(len(labelled))[:half]
        # The last batch is filled up from the first, so that all are alike in size.
        batch = unlabelled[np.arange(start, start + min(half, len(unlabelled))) % len(unlabelled)]
        points = np.concatenate([labelled[chosen], batch])
        runs = [_embed(points, labels[chosen] / spread, generator) for _ in range(trials)]
        ranks = rankdata([errors for _, errors in runs], axis=0).sum(1)
        plane, _ = runs[ranks.argmin()]
        found.append(propagate(plane, labels[chosen]))
    return np.concatenate(found)[: len(unlabelled)]


def _embed(points: Array, labels: Array, generator: Generator) -> tuple[Array, list[float]]:
    """Embed points in the plane, with two errors: the divergence and labelled neighbours' RMSE."""
    perplexity, seed = min(_PERPLEXITY, (len(points) - 1) / 3), generator.integers(2**31)
    tsne = TSNE(perplexity=perplexity, random_state=seed, **_TSNE_OPTIONS)
    plane = tsne.fit_transform(points)
    first, second = np.nonzero(np.isfinite(_near_distances(plane)[: len(labels), : len(labels)]))
    squares = np.square(labels[first] - labels[second])
    squares = squares[np.isfinite(squares)]
    return plane, [tsne.kl_divergence_, np.sqrt(squares.mean()) if len(squares) else np.inf]


def _near_distances(plane: Array) -> Array:
    """Return all distances. Those that reach the mean nearest-neighbour distance are infinite."""
    distances = cdist(plane, plane)
    np.fill_diagonal(distances, np.inf)
    return np.where(distances < distances.min(1).mean(), distances, np.inf)


def propagate(plane: Array, labels: Array) -> Array:
    """Label each unlabelled point with the mean of the near labels, weighted by inverse distance.

    The labelled points come first in ``plane``.
    """
    weights = 1 / (_near_distances(plane)[len(labels) :, : len(labels)] + 1e-9)
    totals = weights @ np.isfinite(labels)
    return weights @ np.nan_to_num(labels) / np.where(totals > 0, totals, np.nan)


def _balanced_weights(labels: Array) -> Array:
    """Give sampling probabilities that make each tenth of each target's range equally likely.

    >>> _balanced_weights(np.array([[0.0], [0.0], [0.0], [9.0]])).round(2)
    array([0.17, 0.17, 0.17, 0.5 ])
    """
    weights = np.zeros(len(labels))
    for values in labels.T:
        if (known := np.isfinite(values)).any():
            edges = np.histogram_bin_edges(values[known], _VALUE_BINS)
            bins = np.digitize(values[known], edges[1:-1])
            weights[known] += 1 / np.bincount(bins)[bins] / len(np.unique(bins))
    return weights / (weights.sum() or 1)


def subsample(labels: Array, generator: Generator) -> Array:
    """Choose at most `_MOST_LABELS` of the tiles that got a label, favouring rare values."""
    known = np.flatnonzero(np.isfinite(labels).any(1))
    if len(known) <= _MOST_LABELS:
        return known
    return generator.choice(known, _MOST_LABELS, replace=False, p=_balanced_weights(labels[known]))
