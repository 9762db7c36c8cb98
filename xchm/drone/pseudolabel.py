"""Model C: a pretrained EfficientNet-b0, trained on the plots and on tiles that look like them."""

import copy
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
from xchm.drone.plot_dataset import PlotDataset, PlotSplit, Unlabelled
from xchm.drone.regressors import BACKBONE, BATCH, EMBEDDER, Examples, image_network, require
from xchm.engines.devices import exclusive
from xchm.errors import ModelError

_TILES, _HEAD_EXAMPLES, _EPOCHS = 10_000, 512, 3
_PLOTS_SHARE = 0.5  # Of each batch.
_TRUNK_RATES = {"adam": 5e-5, "sgd": 1e-3}

MOST_LABELS = 5000
_HALF_BATCH, _PERPLEXITY, _ITERATIONS = 75, 25, 400
_VALUE_BINS = 10

Array = np.ndarray
Generator = np.random.Generator


class PseudolabelLearner:
    def __init__(self, dataset: PlotDataset, settings: PlotSettings) -> None:
        self.dataset, self.settings = dataset, settings
        with regressors.seeded(settings.seed):
            embedder, trunk = (
                _pretrained(n, len(dataset.bands), settings.pretrained)
                for n in (EMBEDDER, BACKBONE)
            )
        self.start = regressors.new_regressor("pseudolabel", dataset, settings, trunk)
        self.unlabelled = Unlabelled(
            dataset, settings.unlabelled or _TILES, np.random.default_rng(settings.seed)
        )
        embedder = nn.Sequential(embedder, nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
        embedder.to(self.start.limits.device)
        with exclusive(self.start.limits.device):
            self.plots = self.start.through(embedder, dataset.tiles).cpu().numpy()
            self.others: dict[int, np.ndarray] = {}
            for start in range(0, len(numbers := self.unlabelled.numbers), BATCH):
                some = numbers[start : start + BATCH]
                features = self.start.through(embedder, self.unlabelled.read(some)).cpu().numpy()
                self.others |= zip(some.tolist(), features, strict=True)

    def __call__(self, split: PlotSplit) -> Fitted:
        dataset, settings, generator = (
            self.dataset,
            self.settings,
            np.random.default_rng(self.settings.seed),
        )
        numbers, own = self.unlabelled.allowed(split), np.flatnonzero(split.training)
        others = np.array([self.others[number] for number in numbers])
        lent = pseudo_labels(
            self.plots[own], dataset.labels[own], others, settings.trials, generator
        )
        numbers, lent = numbers[kept := capped(lent, generator)], lent[kept]
        labels = np.concatenate([dataset.labels[own], lent])
        chances = np.append(
            np.full(len(own), _PLOTS_SHARE / len(own)), (1 - _PLOTS_SHARE) * balance(lent)
        )
        chances /= chances.sum()

        def tiles(drawn: np.ndarray) -> np.ndarray:
            return np.stack(
                [
                    dataset.tiles[own[i]]
                    if i < len(own)
                    else self.unlabelled.read([numbers[i - len(own)]])[0]
                    for i in drawn
                ]
            )

        network = copy.deepcopy(self.start)
        regressors.set_limits(network, dataset, split)
        held = dataset.tiles[split.validation], dataset.labels[split.validation]
        with exclusive(network.limits.device):
            some = generator.choice(len(labels), min(len(labels), _HEAD_EXAMPLES), False, chances)
            maps = torch.cat(
                [
                    network.through(network.trunk, tiles(some[i : i + BATCH]))
                    for i in range(0, len(some), BATCH)
                ]
            )
            examples = Examples(
                lambda drawn: maps[drawn], labels[some], chances[some] / chances[some].sum()
            )
            chosen = regressors.tune_head(
                network, examples, regressors.on_maps(network, *held), settings
            )
            regressors.train(
                nn.Sequential(network.trunk, network.head),
                network.limits,
                Examples(lambda drawn: network.prepare(tiles(drawn)), labels, chances),
                Examples(lambda drawn: network.prepare(held[0][drawn]), held[1]),
                chosen | {"rate": _TRUNK_RATES[chosen["optimizer"]]},
                settings.max_steps or -(-_EPOCHS * len(labels) // BATCH),
                settings.seed,
            )
        return regressors.finished(network, dataset, chosen | {"pseudo_labels": len(lent)})


def _pretrained(name: str, bands: int, folder: Any) -> nn.Module:
    """Only safetensors are read: other checkpoints are pickles."""
    require("timm")
    how = f"Pass pretrained=, a folder with {name}.safetensors or {name}/model.safetensors."
    if folder is None:
        try:
            path = require("huggingface_hub").hf_hub_download(f"timm/{name}", "model.safetensors")
        except OSError as error:
            raise ModelError(f"Can't download timm/{name} ({redact(error)}). {how}") from None
    else:
        places = (
            Path(folder, file).expanduser()
            for file in (f"{name}.safetensors", f"{name}/model.safetensors")
        )
        if not (path := next((str(place) for place in places if place.is_file()), None)):
            raise ModelError(f"{folder} lacks timm's {name}. {how}")
    try:
        return image_network(name, bands, pretrained=True, pretrained_cfg_overlay={"file": path})
    except Exception as error:
        raise ModelError(
            f"{path} does not hold timm's {name} ({str(error)[:200]}). {how}"
        ) from None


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
        found.append(propagate(tried[ranks.argmin()][0], labels[chosen]))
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


def propagate(plane: Array, labels: Array) -> Array:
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
