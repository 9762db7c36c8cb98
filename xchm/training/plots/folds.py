"""Spatially stratified splits: near neighbours are dealt to different folds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xchm.errors import LabelError
from xchm.training.plots.study import Study

FOLDS = 5
_SHARED = 0.9  # Plots nearer than this share of a side have ground in common.


class Split(NamedTuple):
    """Masks over the plots."""

    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def _in_order(centres: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Halve the plots across their longer extent, down to groups of one plot a fold."""
    if len(chosen) <= FOLDS:
        return chosen
    along = centres[chosen, np.ptp(centres[chosen], axis=0).argmax()]
    halves = np.split(
        chosen[np.argsort(along, kind="stable")], [-(-len(chosen) // (2 * FOLDS)) * FOLDS]
    )
    return np.concatenate([_in_order(centres, half) for half in halves])


def deal(study: Study, chosen: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Each plot's fold, or -1. Plots with the same gaps are dealt together, to spread those too."""
    photos, gaps = study.places.photos, np.isnan(study.labels).dot(2 ** np.arange(len(study.units)))
    groups = sorted(set(zip(gaps[chosen], photos[chosen], strict=True)))
    members = (np.flatnonzero(chosen & (gaps == g) & (photos == p)) for g, p in groups)
    order = np.concatenate([_in_order(study.places.centres, plots) for plots in members])
    cards = [generator.permutation(FOLDS) for _ in range(0, len(order), FOLDS)]
    folds = np.full(len(chosen), -1)
    folds[order] = np.concatenate(cards)[: len(order)]
    return folds


def apart(study: Study, learning: np.ndarray, validation: np.ndarray, test: np.ndarray) -> Split:
    """Without the plots that share ground with a test plot."""
    learning = learning & ~study.places.overlap(
        study.places[test], study.lenses, _SHARED * study.side
    )
    split = Split(learning & ~validation, learning & validation, test)
    if np.isfinite(study.labels[split.training]).sum(0).min() < 3 or not split.validation.any():
        raise LabelError(
            f"Squares of {study.size:g} m around the plots overlap so much that none can be "
            "tested apart. Pass a smaller size=, or plots that lie further apart."
        )
    return split


def rotate(study: Study, folds: np.ndarray) -> Iterator[Split]:
    """Three fifths to train on, one to validate and one to test, as in the paper."""
    for fold in range(FOLDS):
        yield apart(study, folds >= 0, folds == (fold + 1) % FOLDS, folds == fold)
