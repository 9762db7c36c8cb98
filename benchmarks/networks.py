"""Simulated imagery, checks and timers for the engines. They need only PyTorch and NumPy."""

import copy
import time

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.sizes import sized
from xchm.engines.devices import exclusive
from xchm.engines.select import NETWORKS
from xchm.networks.inputs import standardise
from xchm.networks.registry import convolutions
from xchm.training.config import HABITS, TrainingConfig
from xchm.training.optim import TrainingStep

MEMBERS, DATES, BANDS = sized((6, 40, 13), (1, 3, 13))
SCALING = (7.2,) * BANDS, (0.6,) * BANDS
# The reference ConvLSTM ensemble's, a pixel.
FLOP = MEMBERS * sum(
    2
    * layer.inputs
    * layer.outputs
    * layer.width**2
    * (DATES if name in ("features", "gates") else 1)
    for name, layer in convolutions("convlstm", BANDS).items()
)


def lively_network(bands, seed, architecture="convlstm"):
    """Large weights and biases, so that every term, far neighbours too, shows in the output."""
    network = NETWORKS[architecture].from_seed(bands, seed)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        list(network.children())[1 + (architecture == "attention")].weight *= 3
        network.output.weight *= 10
        for layer in network.children():
            if layer.bias is not None:
                layer.bias += 0.3 * torch.randn(layer.bias.shape, generator=generator)
    return network


def numbers(dates, bands, height, width):
    """Pixels with holes, their days and a scaling."""
    generator = np.random.default_rng(0)
    pixels = generator.integers(1, 4000, (dates, bands, height, width), dtype=np.int16)
    pixels *= generator.random((dates, 1, height, width)) > 0.3
    scaling = (
        tuple(np.linspace(6.8, 7.2, bands).tolist()),
        tuple(np.linspace(1, 1.4, bands).tolist()),
    )
    return pixels, np.linspace(20, 340, dates), scaling


def scene(dates, height, width, seed):
    """Pixels with clouds and holes, their days, and the standardised height that darkens them."""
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
    return pixels.short().numpy(), days, canopy[0].numpy()


def batches(recipe, seed):
    (pixels, days, height), side = scene(DATES, 96, 96, seed), recipe.crop
    days, generator = np.tile(np.float32(days), (recipe.batch, 1)), np.random.default_rng(seed)
    while True:
        corners = generator.integers(96 - side, size=(recipe.batch, 2))
        crops, labels = (
            np.stack([part[..., y : y + side, x : x + side] for y, x in corners])
            for part in (pixels, height)
        )
        yield crops, days, labels, np.zeros_like(labels)


def _recipe(architecture, preset="default"):
    return TrainingConfig.of(preset, {}).settled(HABITS[architecture], 1, 1.0, False)


def trained(architecture, seed, steps, device):
    network, recipe = (
        NETWORKS[architecture].from_seed(BANDS, seed).to(device),
        _recipe(architecture),
    )
    step = TrainingStep(network, recipe, SCALING, {})
    for done, batch in zip(range(steps), batches(recipe, seed), strict=False):
        step(1 - done / steps, *batch)
    return network


def _inputs(pixels, days, scaling, device):
    images, valid = standardise(torch.from_numpy(pixels).to(device), scaling)
    return images, valid, torch.tensor(days).to(images).expand(len(images), -1)


@torch.no_grad()
def reference(networks, pixels, days, scaling, device="cpu"):
    """The plain modules in float64."""
    images, valid, days = _inputs(pixels[None], days, scaling, device)
    doubles = (copy.deepcopy(network).to(device, torch.float64) for network in networks)
    return torch.cat([n(images.double(), valid, days.double()) for n in doubles]).cpu().numpy()


def deviations(outputs, expected):
    """Of the ensemble's mean, in units of its σ."""
    sigma = np.sqrt(np.exp(expected[:, 1]).mean(0) + expected[:, 0].var(0))
    return np.abs(outputs[:, 0].mean(0) - expected[:, 0].mean(0)) / sigma


def check_engine(build, architecture, shape, limit):
    """The largest error in the whole image and in a corner of it."""
    (pixels, days, scaling), (_, bands, height, width) = numbers(*shape), shape
    networks = [lively_network(bands, seed, architecture) for seed in (0, 1)]
    expected, run = reference(networks, pixels, days, scaling), build(networks, scaling)
    windows = [(slice(0, height), slice(0, width))]
    windows.append((slice(height * 3 // 4, height), slice(width // 2, width // 2 + 1)))
    worst = np.max([abs(run(pixels, days, keep) - expected[..., *keep]).max() for keep in windows])
    assert worst <= limit, f"{architecture} on {shape} is off by {worst}"
    return worst


def check_gradients(trainable, architecture, shape, device, limit):
    """The largest error of the loss or of a layer's gradient, relative to its norm."""
    pixels, days, scaling = numbers(2 * shape[0], *shape[1:])
    images, valid, days = _inputs(pixels.reshape(2, *shape), days[::2], scaling, device)
    network, results = lively_network(shape[1], 4, architecture).to(device), []
    with exclusive(device):
        for forward in network, trainable(network):
            loss = (forward(images, valid, days) - images[:, 0, :1]).square().mean()
            results.append([loss.detach(), *torch.autograd.grad(loss, list(network.parameters()))])
    errors = [(b - a).norm() / (a.norm() + 1e-6) for a, b in zip(*results, strict=True)]
    worst = float(torch.stack(errors).max())
    assert worst <= limit, f"{architecture}'s gradients on {shape} are off by {worst}"
    return worst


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
        network = NETWORKS[architecture].from_seed(BANDS, 0).to(device)
        step = TrainingStep(network, recipe, SCALING, {})
        step.forward = network if eager else step.forward
        return 1e3 * seconds(lambda: [step(1, *batch) for _ in range(count)], device) / count

    ours, eager = milliseconds(False), milliseconds(True)
    return (
        f"{architecture}, {recipe.batch} crops of {recipe.crop} px: {ours:.1f} ms a step; "
        f"plain eager float32 {eager:.1f} ms, {eager / ours:.2f}×"
    )
