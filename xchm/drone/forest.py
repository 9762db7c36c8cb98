"""Model A of Kröber et al. (2023): random forests, stored as plain arrays and not as pickles."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from xchm.core.parallel import thread_pool
from xchm.drone.features import FeatureExtractor, plant_levels
from xchm.drone.methods import Fitted, PlotSettings, quarters
from xchm.drone.plot_dataset import PlotDataset, PlotSplit

Array = np.ndarray

_PARTS = "roots", "children", "features", "values"  # The arrays that store a forest.
# The hyperparameters that are tried.
_GRID = [{"max_features": f, "min_samples_leaf": n} for f, n in product((0.1, 0.4), (1, 4))]
_TRIAL_TREES, _TREES = 50, 200


class ForestLearner:
    """Computes the plots' features once, and then fits one forest for each target and split."""

    def __init__(self, dataset: PlotDataset, settings: PlotSettings) -> None:
        self.dataset, self.seed = dataset, settings.seed
        levels = plant_levels(dataset.tiles, dataset.bands)
        features = FeatureExtractor(dataset.bands, dataset.side, levels)
        with thread_pool("features") as pool:
            sums = [list(pool.map(features.sums, part)) for part in quarters(dataset.tiles)]
        self.features = features.from_sums(np.sum(sums, 0))

    def __call__(self, split: PlotSplit) -> Fitted:
        """Fit on the training and validation plots together, as the tuning is out of bag."""
        weights, estimates, chosen = dict[str, np.ndarray](), [], {}
        for number, name in enumerate(self.dataset.units):
            labels = self.dataset.labels[:, number]
            known = (split.training | split.validation) & np.isfinite(labels)
            trees, chosen[name] = tuned_forest(self.features[known], labels[known], self.seed)
            weights |= {f"{number}.{part}": values for part, values in trees.items()}
            estimates.append(predict_trees(trees, self.features))
        return Fitted(weights, np.stack(estimates, 1), chosen)


def tuned_forest(features: Array, labels: Array, seed: int) -> tuple[dict[str, Array], dict]:
    """Fit a forest with the hyperparameters that have the least squared error out of bag."""
    from sklearn.ensemble import RandomForestRegressor  # Prediction does without it.

    def score(options: dict[str, Any]) -> float:
        forest = RandomForestRegressor(_TRIAL_TREES, oob_score=True, random_state=seed, **options)
        return float(forest.fit(features, labels).oob_score_)

    best = max(_GRID, key=score)
    forest = RandomForestRegressor(_TREES, random_state=seed, **best).fit(features, labels)
    return forest_to_arrays(forest), best


def forest_to_arrays(forest: Any) -> dict[str, Array]:
    """Convert scikit-learn's forest to plain arrays.

    A leaf is its own child. ``values`` holds a leaf's prediction, or a branch's threshold.
    """
    trees = [estimator.tree_ for estimator in forest.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    children, values = [], []
    for tree, root in zip(trees, roots, strict=True):
        leaf, both = tree.children_left < 0, [tree.children_left, tree.children_right]
        children.append(root + np.where(leaf, np.arange(len(leaf)), both).T)
        # Rounded down, so that a float32 feature falls on the same side.
        low = tree.threshold.astype(np.float32)
        low = np.where(low > tree.threshold, np.nextafter(low, np.float32(-np.inf)), low)
        values.append(np.where(leaf, tree.value[:, 0, 0], low))
    features = np.concatenate([tree.feature for tree in trees]).clip(min=0)
    whole = (np.array(part, np.int32, order="C") for part in (roots, np.vstack(children), features))
    return dict(zip(_PARTS, (*whole, np.concatenate(values).astype(np.float32)), strict=True))


class ForestPredictor:
    """Predicts with one forest for each target. Weights are named ``<target's number>.<part>``."""

    def __init__(
        self, features: FeatureExtractor, weights: Mapping[str, Array], targets: int
    ) -> None:
        self.features = features
        self._no_sums = features.sums(np.full((len(features.bands), 2, 2), np.nan, np.float32))
        self.forests = [{part: weights[f"{i}.{part}"] for part in _PARTS} for i in range(targets)]
        for trees in self.forests:
            _check_trees(trees, features.from_sums(self._no_sums[None] + 1).shape[1])

    def encode_quarters(self, quarters: Array) -> Array:
        has_imagery = zip(quarters, np.isfinite(quarters[:, 0]).any((1, 2)), strict=True)
        return np.array([self.features.sums(q) if has else self._no_sums for q, has in has_imagery])

    def __call__(self, encoded: Sequence[Array]) -> Array:
        features = self.features.from_sums(np.sum(encoded, 0))
        return np.stack([predict_trees(trees, features) for trees in self.forests], 1)


def predict_trees(trees: Mapping[str, Array], features: Array) -> Array:
    """Predict by walking down all the trees at once, and averaging their leaves."""
    roots, children, chosen, values = (trees[part] for part in _PARTS)
    nodes, rows = np.tile(roots, (len(features), 1)), np.arange(len(features))[:, None]
    while True:
        following = children[nodes, (features[rows, chosen[nodes]] > values[nodes]).view(np.int8)]
        if (following == nodes).all():
            return values[nodes].mean(1)
        nodes = following


def _check_trees(trees: Mapping[str, Array], features: int) -> None:
    """Refuse damaged trees, in which a walk could leave the arrays or never end."""
    nodes = np.arange(count := len(trees["values"]))[:, None]
    limits = {"roots": (0, count), "children": (nodes, count), "features": (0, features)}
    if (trees["children"].shape, trees["features"].shape) != ((count, 2), (count,)) or not all(
        trees[part].size and ((low <= trees[part]) & (trees[part] < high)).all()
        for part, (low, high) in limits.items()
    ):
        raise ValueError("a tree has a loop or a loose end")
