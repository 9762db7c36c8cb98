"""Random networks and inputs, and checks of engines on them. They need only PyTorch and NumPy."""

import copy

import numpy as np
import torch

from xchm.engines.devices import exclusive
from xchm.engines.pytorch import TileRunner
from xchm.engines.select import PREDICTION_ENGINES, find_engine
from xchm.networks.inputs import InputTile, Observations, Scaling, count_channels, standardise
from xchm.networks.registry import NetworkFactory, find_architecture


def factory(architecture, channels, outputs=2, **config):
    return NetworkFactory(find_architecture(architecture), channels, outputs, config)


def lively_network(channels, seed, architecture="convlstm", outputs=2, **config):
    """Large weights and biases, so that every term, far neighbours too, shows in the output."""
    network = factory(architecture, channels, outputs, **config).from_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        list(network.children())[2 if architecture == "attention" else 1].weight *= 3
        network.output.weight *= 10
        for layer in network.children():
            if layer.bias is not None:
                layer.bias += 0.3 * torch.randn(layer.bias.shape, generator=generator)
    return network


def random_tile(dates, bands, height, width, covariates=False):
    """A tile with holes, and its scalings. The covariates are a time series and a static layer."""
    generator = np.random.default_rng(0)
    pixels = generator.integers(1, 4000, (dates, bands, height, width), dtype=np.int16)
    # The mask alone says what is missing. The values under it stay, and must have no effect.
    valid = generator.random((dates, height, width)) > 0.3
    groups = [Observations(pixels, valid)]
    scalings = [Scaling(np.linspace(6.8, 7.2, bands).tolist(), np.linspace(1, 1.4, bands).tolist())]
    for steps, transform in [(dates, "log"), (1, "linear")] if covariates else []:
        values = generator.uniform(0.5, 3, (steps, 2, height, width)).astype(np.float32)
        values[:, 0][generator.random((steps, height, width)) < 0.3] = np.nan
        groups.append(Observations.from_stored(values))
        scalings.append(Scaling((0.5, 1.0), (1.0, 2.0), transform, static=transform == "linear"))
    return InputTile(tuple(groups), np.linspace(20, 340, dates)), scalings


def network_inputs(tile, scalings, device="cpu"):
    """A batch of one."""
    images, valid = standardise(tile.apply(lambda a: torch.from_numpy(a).to(device)), scalings)
    return images[None], valid[None], torch.tensor(tile.days).to(images)[None]


def fused_ensemble(networks, scalings, device):
    engine = find_engine(PREDICTION_ENGINES, networks[0], "triton", scalings)
    return TileRunner(engine(networks, scalings, device), device)


@torch.no_grad()
def reference(networks, tile, scalings, device="cpu"):
    """The plain modules in float64."""
    images, valid, days = network_inputs(tile, scalings, device)
    doubles = (copy.deepcopy(network).to(device, torch.float64) for network in networks)
    return torch.cat([n(images.double(), valid, days.double()) for n in doubles]).cpu().numpy()


def check_engine(build, architecture, shape, limit, covariates=False, **config):
    """The largest error in the whole image and in a corner of it."""
    (tile, scalings), (height, width) = random_tile(*shape, covariates), shape[2:]
    channels = count_channels(scalings)
    networks = [lively_network(channels, seed, architecture, **config) for seed in (0, 1)]
    expected, run = reference(networks, tile, scalings), build(networks, scalings)
    windows = [(slice(0, height), slice(0, width))]
    windows.append((slice(height * 3 // 4, height), slice(width // 2, width // 2 + 1)))
    worst = np.max([abs(run(tile, keep) - expected[..., *keep]).max() for keep in windows])
    assert worst <= limit, f"{architecture} on {shape} is off by {worst}"
    return worst


def check_gradients(trainable, architecture, shape, device, limit):
    """The largest error of the loss or of a layer's gradient, relative to its norm."""
    batch = network_inputs(*random_tile(2 * shape[0], *shape[1:]), device)
    images, valid, days = (part[0].unflatten(0, (2, -1)) for part in batch)
    network, results = lively_network(shape[1], 4, architecture).to(device), []
    with exclusive(device):
        for forward in network, trainable(network):
            loss = (forward(images, valid, days) - images[:, 0, :1]).square().mean()
            results.append([loss.detach(), *torch.autograd.grad(loss, list(network.parameters()))])
    errors = [(b - a).norm() / (a.norm() + 1e-6) for a, b in zip(*results, strict=True)]
    worst = float(torch.stack(errors).max())
    assert worst <= limit, f"{architecture}'s gradients on {shape} are off by {worst}"
    return worst
