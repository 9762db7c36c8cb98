"""``predict`` and a training step beside their peers: 6 members, 40 dates, 13 bands.

    ./run pytest benchmarks/test_predict_speed.py -o faulthandler_timeout=0

The imagery is simulated, and 512 px square unless ``$XCHM_BENCHMARK_SIZE`` says otherwise. The
model is trained here first, as its halo and its tolerance of rounding must be real ones.
Pytest's cache keeps it.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch
from dask.system import CPU_COUNT

import xchm
from benchmarks.networks import DATES, FLOP, seconds, training_steps
from benchmarks.peers import FLOATS, PEERS
from benchmarks.sizes import TINY, sized
from xchm.engines.cpu.simd import HAS_INT16_PRODUCTS
from xchm.engines.devices import one_thread
from xchm.networks.inputs import InputTile, standardise

SIZE, CPU = int(os.environ.get("XCHM_BENCHMARK_SIZE", sized(512, 64))), torch.device("cpu")
TILES = sized((SIZE // 2, SIZE // 4, SIZE // 8), (SIZE // 2,))
MATRIX = sized(2048, 128)
TRIAL_DATES = sized(5, 2)
TRAINING = sized({"max_steps": 100}, {"max_steps": 2, "members": 1})


def fitted(architecture, cache):
    if not (path := cache.mkdir("models") / f"{architecture}{'-tiny' * TINY}.safetensors").exists():
        cube, height = xchm.sample.forest(96, DATES, seed=0, level="L1C")
        cube.chm.fit(height, architecture=architecture, **TRAINING, device="cpu").save(path)
    return xchm.Model.load(path)


@pytest.fixture(scope="module")
def model(pytestconfig):
    return fitted("convlstm", pytestconfig.cache)


@pytest.fixture(scope="module")
def cube():
    return xchm.sample.forest(SIZE, DATES, seed=1, level="L1C")[0]


@pytest.fixture(scope="module")
def images(cube, model):
    """The peers' input is prepared beforehand."""
    reflectance = cube[list(model.spec.bands)].to_dataarray().transpose("time", ...).values
    tile = InputTile.from_stored([np.rint(reflectance * 1e4).astype(np.int16)], np.empty(0))
    return standardise(tile, model.spec.scalings)[0].numpy()


@torch.inference_mode()
def plain_eager(model, images):
    """The reference modules as they are, on all cores, over the whole image."""
    outputs = [network(torch.from_numpy(images)[None]) for network in model.networks()]
    return model.spec.target.mixture(torch.cat(outputs).numpy())


def errors(model, height, exact):
    """The mean, the 99.9th percentile and the largest, in σ."""
    error = np.abs(height - exact.mean) / np.sqrt(model.spec.target.calibration(exact.variance))
    return error.mean(), np.quantile(error, 0.999), error.max()


class Table:
    def __init__(self, model):
        self.model, self.rows, self.notes, self.exact = model, {}, [], None

    def add(self, name, taken, height=None, how=""):
        self.rows[name] = taken, height, how

    def lines(self):
        peers = [self.rows[name][0] for name in PEERS if name in self.rows]
        for name, (taken, height, how) in self.rows.items():
            line = f"{name:>14}: {taken:6.1f} s, {SIZE**2 / 1e4 / taken:.3f} km²/s"
            if self.exact:
                line += f", {self.rows['plain eager'][0] / taken:.2f}× eager"
            if peers:
                line += f", {min(peers) / taken:.2f}× the fastest peer"
            if self.exact and height is not None:
                line += "; |Δ|/σ mean {:.0e}, 99.9% {:.0e}, max {:.0e}".format(
                    *errors(self.model, height, self.exact)
                )
            yield f"{line}  {how}"
        yield from self.notes


@pytest.fixture(scope="module")
def table(model, request):
    table = Table(model)
    table.notes.append(f"Halo: {model.spec.halo} px. Products in int16: {HAS_INT16_PRODUCTS}.")
    yield table
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print("", *table.lines(), sep="\n")


def test_plain_eager(benchmark, model, images, table):
    plain_eager(model, images[:1])
    table.exact = benchmark.pedantic(plain_eager, (model, images))
    assert np.isfinite(table.exact.mean).all()
    table.add("plain eager", benchmark.stats["min"])


@pytest.mark.parametrize("precision", ["auto", "exact"])
def test_predict(benchmark, cube, model, table, precision):
    def run(data=cube):
        return data.chm.predict(model, precision=precision, device="cpu").compute()

    run(cube.isel(x=slice(8), y=slice(8)))
    result = benchmark.pedantic(run)
    table.add(f"xchm, {precision}", benchmark.stats["min"], result.height.values)
    assert (result.n_obs == DATES).all()
    if table.exact:
        mean, tail, worst = errors(model, result.height.values, table.exact)
        assert worst <= 0.001 if precision == "exact" else mean <= 0.02 and tail <= 0.15


def windows(tile, halo):
    """Tiles with their halos, all of one shape: those at the edge slide inwards."""
    side = tile + (halo if 2 * tile == SIZE else 2 * halo)
    for corner in product(range(0, SIZE, tile), repeat=2):
        starts = [min(max(start - halo, 0), SIZE - side) for start in corner]
        yield (
            tuple(slice(start, start + side) for start in starts),
            tuple(slice(c - s, c - s + tile) for c, s in zip(corner, starts, strict=True)),
            tuple(slice(start, start + tile) for start in corner),
        )


def map_windows(members, images, windows, threads):
    outputs = np.zeros((len(members), 2, *images.shape[2:]), np.float32)

    def run(window):
        seen, inner, place = window
        piece = np.ascontiguousarray(images[..., *seen])
        outputs[..., *place] = np.concatenate([member(piece) for member in members])[..., *inner]

    with one_thread(), ThreadPoolExecutor(CPU_COUNT // threads) as pool:
        list(pool.map(run, windows))
    return outputs


def ready(build, networks, images, window, precision, threads):
    sample = np.ascontiguousarray(images[..., *window[0]])
    members = [build(network, sample, precision, threads) for network in networks]
    for member in members:  # One at a time, as compiling is not safe on threads.
        map_windows([member], images, [window], threads)
    return members


@pytest.mark.parametrize("name", PEERS)
def test_peer(benchmark, model, images, table, name):
    """At its best tile size and use of cores, and its fastest precision within the budget."""
    (build, precisions), networks, trials = PEERS[name], model.networks(), []
    for precision, tile, threads in product(precisions, TILES, {1, CPU_COUNT}):
        few, every = images[:TRIAL_DATES], list(windows(tile, model.spec.halo))
        some = every[: max(len(every) // 4, CPU_COUNT)]
        trial = ready(build, networks[:1], few, some[0], precision, threads), few, some, threads
        taken = seconds(lambda trial=trial: map_windows(*trial), CPU, rounds=1)
        trials.append((taken * len(every) / len(some), precision, tile, threads))

    corner, refused = (slice(0, 64),) * 2, set()
    exact, sample = plain_eager(model, images[..., *corner]), images[..., *corner]
    for taken, precision, tile, threads in sorted(trials):  # noqa: B007
        if precision in refused:
            continue
        if precision == "float32":
            break
        members = ready(build, networks, sample, (corner,) * 3, precision, threads)
        outputs = map_windows(members, sample, [(corner,) * 3], threads)
        mean, tail, _ = errors(model, model.spec.target.mixture(outputs).mean, exact)
        if mean <= 0.02 and tail <= 0.15:
            break
        refused.add(precision)
        taken *= len(networks) * DATES / TRIAL_DATES
        table.notes.append(
            f"{name} in {precision} would take about {taken:.0f} s, but is outside the budget: "
            f"|Δ|/σ mean {mean:.3f}, 99.9% {tail:.2f}."
        )

    every = list(windows(tile, model.spec.halo))
    members = ready(build, networks, images, every[0], precision, threads)
    outputs = benchmark.pedantic(map_windows, (members, images, every, threads))
    height = model.spec.target.mixture(outputs).mean
    table.add(name, benchmark.stats["min"], height, f"{precision}, {tile} px, {threads} thread(s)")
    assert np.isfinite(height).all()


def test_attention(benchmark, cube, table, cache):
    """Another network, so only its time is set beside the ConvLSTM's."""
    model = fitted("attention", cache)
    result = benchmark.pedantic(
        lambda: cube.chm.predict(model, device="cpu").compute(), rounds=3, warmup_rounds=1
    )
    assert np.isfinite(result.height).all()
    table.add("attention", benchmark.stats["min"])


@pytest.mark.parametrize("precision", FLOATS)
def test_ceiling(benchmark, table, precision):
    """The reference's arithmetic at the rate of a large matrix product, by the faster library."""
    matrix, laps = torch.randn(MATRIX, MATRIX).to(getattr(torch, precision)), []
    libraries = [matrix, matrix.numpy()] if precision == "float32" else [matrix]

    def multiply():
        for operand in libraries:
            start = time.perf_counter()
            product = operand @ operand
            laps.append(time.perf_counter() - start)
        return product

    assert abs(benchmark.pedantic(multiply, rounds=8)).mean() > 1
    rate = 2 * MATRIX**3 / min(laps)
    table.add(f"{precision} ceiling", SIZE**2 * FLOP / rate, how=f"{rate / 1e9:.0f} GFLOP/s")


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_training_step(benchmark, table, preset):
    """On one core, as members train side by side."""
    with one_thread():
        table.notes.append(benchmark.pedantic(training_steps, ("convlstm", preset, CPU, 1)))
    assert "ms a step" in table.notes[-1]
