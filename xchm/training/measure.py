"""Measure what a trained ensemble needs, and how good it is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xchm.bars import progress_bar
from xchm.imagery.probe import on_cluster
from xchm.networks.architectures import NETWORKS, Ensemble, build_ensemble, rounding_ensembles
from xchm.networks.devices import choose_device
from xchm.networks.dimensions import receptive_radius
from xchm.networks.network import Network
from xchm.networks.scaling import Scaling
from xchm.training.blocks import first_blocks
from xchm.training.cache import Cache
from xchm.training.holdout import Predictor, calibrate_and_score, threads
from xchm.training.member import Job
from xchm.training.progress import Arrays
from xchm.training.split import Split
from xchm.training.tolerance import find_seams, needed_halo, tolerates_rounding
from xchm.uncertainty.calibration import Calibration
from xchm.uncertainty.correlation import Correlation

_ROUNDING_PIXELS = 1_000


class Measured(NamedTuple):
    halo: int
    tolerates_half: bool
    calibration: Calibration
    correlation: Correlation
    scores: dict[str, dict[str, float]]


def exact_ensemble(networks: Sequence[Network], scaling: Scaling, device: str | None) -> Ensemble:
    """It runs in this process, which may lack the GPUs of its cluster."""
    here = choose_device(None if on_cluster() and device != "cpu" else device)
    return build_ensemble(networks, scaling, here, half=False)


def measure(
    job: Job,
    cache: Cache,
    members: Sequence[Arrays],
    split: Split,
    slots: tuple[int, int],
    generator: np.random.Generator,
) -> Measured:
    """``slots`` is the fewest that a pixel may fill, and their number."""

    def networks() -> list[Network]:
        return [NETWORKS[job.architecture].from_weights(weights) for weights in members]

    full = receptive_radius(job.architecture, slots[1])
    with progress_bar("Calibrating", total=3, unit="stage") as bar, threads() as map:
        ensemble = exact_ensemble(networks(), job.scaling, job.device)
        seams = find_seams(cache, ensemble, job.target, split.validation, map)
        bar.update()
        predictor = Predictor(
            cache, ensemble, job.target, needed_halo(seams, full, np.asarray), map
        )
        calibration, correlation, scores = calibrate_and_score(
            predictor, split, slots[0], generator
        )
        bar.update()
        engines = ensemble, *rounding_ensembles(networks(), job.scaling)
        exact, *rough = (Predictor(cache, engine, job.target, 2, map) for engine in engines)
        blocks = first_blocks(split.validation, _ROUNDING_PIXELS)
        tolerates_half = tolerates_rounding(exact, rough, blocks, calibration)
        bar.update()
    halo = needed_halo(seams, full, calibration)
    return Measured(halo, tolerates_half, calibration, correlation, scores)
