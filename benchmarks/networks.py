"""Simulated imagery and timers for the engines. They need only PyTorch and NumPy."""

import time

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.sizes import sized
from tests.engines.checks import factory
from xchm.networks.inputs import InputTile, Scaling
from xchm.training.config import TrainingConfig
from xchm.training.optim import TrainingStep

MEMBERS, DATES, BANDS = sized((6, 40, 13), (1, 3, 13))
SCALINGS = [Scaling((7.2,) * BANDS, (0.6,) * BANDS)]
# Of the reference ConvLSTM ensemble, for each pixel.
FLOP = MEMBERS * sum(
    2 * layer.weight.numel() * (DATES if name in ("features", "gates") else 1)
    for name, layer in factory("convlstm", BANDS).from_seed(0).named_children()
)


def scene(dates, height, width, seed):
    """A tile with clouds and holes, and the standardised height that darkens them."""
    generator = torch.Generator().manual_seed(seed)

    def field(count, scale):
        coarse = torch.randn(1, count, height // scale + 2, width // scale + 2, generator=generator)
        return F.interpolate(coarse, (height, width), mode="bicubic")[0]

    canopy, days = field(1, 6), np.linspace(5, 360, dates)
    season = torch.tensor(np.sin(days / 365 * np.pi), dtype=torch.float32).view(-1, 1, 1, 1)
    logs = torch.randn(dates, BANDS, height, width, generator=generator).mul_(0.2).add_(7)
    logs -= season * torch.linspace(-0.1, 0.4, BANDS).view(-1, 1, 1) * (canopy + 0.3 * field(1, 2))
    logs += 1.5 * (field(dates, 40) > 1)[:, None]
    pixels = logs.exp_().clamp_(1, 20_000).mul_((field(dates, 60) < 1.7)[:, None])
    return InputTile.from_stored([pixels.short().numpy()], days), canopy[0].numpy()


def batches(recipe, seed):
    (tile, height), side = scene(DATES, 96, 96, seed), recipe.crop
    days, generator = np.tile(np.float32(tile.days), (recipe.batch, 1)), np.random.default_rng(seed)
    while True:
        corners = generator.integers(96 - side, size=(recipe.batch, 2))
        crops, labels = (
            np.stack([part[..., y : y + side, x : x + side] for y, x in corners])
            for part in (tile.optical.values, height)
        )
        yield InputTile.from_stored([crops], days), labels, np.zeros_like(labels)


def _recipe(architecture, preset="default"):
    return TrainingConfig.of(preset, {}).completed(
        factory(architecture, BANDS).training_defaults, 1, 1.0, False
    )


def trained(architecture, seed, steps, device):
    network, recipe = (
        factory(architecture, BANDS).from_seed(seed).to(device),
        _recipe(architecture),
    )
    step = TrainingStep(network, recipe, SCALINGS, {})
    for done, batch in zip(range(steps), batches(recipe, seed), strict=False):
        step(1 - done / steps, *batch)
    return network


def deviations(outputs, expected):
    """Of the ensemble's mean, in units of its σ."""
    sigma = np.sqrt(np.exp(expected[:, 1]).mean(0) + expected[:, 0].var(0))
    return np.abs(outputs[:, 0].mean(0) - expected[:, 0].mean(0)) / sigma


def seconds(work, device, rounds=3):
    """The median, after one round to warm up."""
    laps = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        laps.append(time.perf_counter() - start)
    return float(np.median(laps[1:]))


def training_steps(architecture, preset, device, count):
    """Whole steps from host memory, optimiser included, beside the same with the plain module."""
    recipe = _recipe(architecture, preset)
    batch = next(batches(recipe, 0))

    def milliseconds(eager):
        network = factory(architecture, BANDS).from_seed(0).to(device)
        step = TrainingStep(network, recipe, SCALINGS, {})
        step.forward = network if eager else step.forward
        return 1e3 * seconds(lambda: [step(1, *batch) for _ in range(count)], device) / count

    ours, eager = milliseconds(False), milliseconds(True)
    return (
        f"{architecture}, {recipe.batch} crops of {recipe.crop} px: {ours:.1f} ms a step; "
        f"plain eager float32 {eager:.1f} ms, {eager / ours:.2f}×"
    )
