"""Model A: a random forest a target, on features of segments and colours."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from sklearn.ensemble import RandomForestRegressor

from xchm.networks.plots.features import Features, plant_levels
from xchm.networks.plots.forest import flatten, walk
from xchm.networks.plots.predictor import quarters
from xchm.training.plots.folds import Split
from xchm.training.plots.learner import Fitted, Settings
from xchm.training.plots.study import Study

_GRID = [{"max_features": f, "min_samples_leaf": n} for f, n in product((0.1, 0.4), (1, 4))]
_TRIAL_TREES, _TREES = 50, 200


class Learner:
    def __init__(self, study: Study, settings: Settings) -> None:
        self.study, self.seed = study, settings.seed
        features = Features(study.bands, study.side, plant_levels(study.tiles, study.bands))
        with ThreadPoolExecutor(CPU_COUNT) as pool:
            sums = [list(pool.map(features.sums, part)) for part in quarters(study.tiles)]
        self.features = features.finish(np.sum(sums, 0))

    def __call__(self, split: Split) -> Fitted:
        """Trees leave out their own validation plots, so both parts serve to train and to tune."""
        weights, estimates, chosen = dict[str, np.ndarray](), [], {}
        for number, (name, labels) in enumerate(
            zip(self.study.units, self.study.labels.T, strict=True)
        ):
            known = (split.training | split.validation) & np.isfinite(labels)
            trees, chosen[name] = tuned_forest(self.features[known], labels[known], self.seed)
            weights |= {f"{number}.{part}": values for part, values in trees.items()}
            estimates.append(walk(trees, self.features))
        return Fitted(weights, np.stack(estimates, 1), chosen)


def tuned_forest(
    features: np.ndarray, labels: np.ndarray, seed: int
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """By the squared error out of bag."""

    def score(options: dict[str, Any]) -> float:
        forest = RandomForestRegressor(_TRIAL_TREES, oob_score=True, random_state=seed, **options)
        return float(forest.fit(features, labels).oob_score_)

    best = max(_GRID, key=score)
    forest = RandomForestRegressor(_TREES, random_state=seed, **best).fit(features, labels)
    return flatten(forest), best
