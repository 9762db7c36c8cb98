"""Train the members side by side, then measure what the ensemble needs and how good it is."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from dask.system import CPU_COUNT
from tqdm.auto import tqdm

from xchm.model import Target
from xchm.networks.convlstm import ConvLSTM
from xchm.networks.cpu.engines import BFloat16Engine
from xchm.networks.ensemble import CpuEnsemble, build_ensemble
from xchm.networks.scaling import Scaling, log_pixels
from xchm.networks.threads import one_thread
from xchm.options import OPTIONS
from xchm.training.batches import Batches
from xchm.training.holdout import Map, Predictor, calibrate_and_score, first_blocks
from xchm.training.member import Job, default_steps, train_member
from xchm.training.sites import Site
from xchm.training.split import Split
from xchm.training.tolerance import find_seams, needed_halo, tolerates_rounding
from xchm.uncertainty.calibration import Calibration

_STOPPING_PIXELS, _STOPPING_HALO = 20_000, 4
_ROUNDING_PIXELS = 1_000
_SCALING_PIXELS = 50_000


class Measured(NamedTuple):
    halo: int
    tolerates_half: bool
    calibration: Calibration
    scores: dict[str, dict[str, float]]


def measure_scaling(sites: Sequence[Site]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    samples = []
    for site in sites:
        labelled = np.flatnonzero(np.isfinite(site.labels))
        some = labelled[:: max(len(labelled) // _SCALING_PIXELS, 1)]
        rows, columns = np.unravel_index(some, site.labels.shape)
        spectra = site.pixels[:, :, rows, columns].transpose(0, 2, 1)
        samples.append(spectra[spectra[..., 0] > 0])
    logs = log_pixels(torch.from_numpy(np.concatenate(samples))).numpy().astype(np.float64)
    return tuple(logs.mean(0).tolist()), tuple(logs.std(0).clip(min=0.01).tolist())


@contextmanager
def _workers(device: torch.device) -> Iterator[Map]:
    """A ``map`` on one thread a core, or on one thread for a GPU."""

    def alone(function: Any, *arguments: Any) -> Any:
        # Fading gradients become denormal, which some processors handle very slowly.
        torch.set_flush_denormal(True)
        with one_thread():
            return function(*arguments)

    pool = ThreadPoolExecutor(CPU_COUNT if device.type == "cpu" else 1)
    try:
        yield lambda function, *lists: pool.map(lambda *row: alone(function, *row), *lists)
    finally:
        pool.shutdown(cancel_futures=True)


def train(
    split: Split,
    scaling: Scaling,
    target: Target,
    seeds: Sequence[int],
    max_steps: int | None,
    device: torch.device,
) -> tuple[list[ConvLSTM], list[int]]:
    """The members, and the steps that each ran."""
    batches = Batches(split.training)
    steps = max_steps or default_steps(batches.size)
    blocks = first_blocks(split.validation, _STOPPING_PIXELS)
    cancelled = threading.Event()
    quiet = not OPTIONS["progress"]
    bar = tqdm(
        total=steps * len(seeds),
        desc="Training",
        unit="step",
        smoothing=0.02,
        mininterval=1,
        disable=quiet,
    )

    def validate(network: ConvLSTM) -> float:
        ensemble = build_ensemble([network], scaling, device, half=False)
        estimate, _, labels = Predictor(ensemble, target, _STOPPING_HALO)(blocks)
        error = float(np.abs(estimate - labels).mean())
        bar.set_postfix_str(f"validation MAE {error:.3g}", refresh=False)
        return error

    def advance(count: int) -> None:
        if cancelled.is_set():
            raise CancelledError
        with bar.get_lock():
            bar.update(count)

    job = Job(batches, scaling, target, steps, device, validate, advance)
    with bar, _workers(device) as map:
        try:
            results = list(map(lambda seed: train_member(job, seed), seeds))
        finally:
            cancelled.set()  # After Ctrl-C or an error, the other members stop at their next step.
    return [network for network, _ in results], [count for _, count in results]


def measure(
    networks: Sequence[ConvLSTM],
    split: Split,
    scaling: Scaling,
    target: Target,
    slots: tuple[int, int],
    device: torch.device,
    generator: np.random.Generator,
) -> Measured:
    """``slots`` is the fewest that a pixel may fill, and their number."""
    quiet = not OPTIONS["progress"]
    with (
        tqdm(total=3, desc="Calibrating", unit="stage", disable=quiet) as bar,
        _workers(device) as map,
    ):
        ensemble = build_ensemble(networks, scaling, device, half=False)
        seams = find_seams(ensemble, target, split.validation, map)
        bar.update()
        predictor = Predictor(ensemble, target, needed_halo(seams, slots[1], np.asarray), map)
        calibration, scores = calibrate_and_score(predictor, split, slots[0], generator)
        bar.update()
        # bfloat16 is the coarser of the two 16-bit formats, so it speaks for float16 too.
        copies = [copy.deepcopy(network).cpu() for network in networks]
        rounded = CpuEnsemble(copies, scaling, BFloat16Engine)
        exact, rough = (Predictor(engine, target, 2, map) for engine in (ensemble, rounded))
        blocks = first_blocks(split.validation, _ROUNDING_PIXELS)
        tolerates_half = tolerates_rounding(exact, rough, blocks, calibration)
        bar.update()
    return Measured(needed_halo(seams, slots[1], calibration), tolerates_half, calibration, scores)
