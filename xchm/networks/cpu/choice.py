"""Which engine suits this processor."""

from __future__ import annotations

import threading
import time
from functools import cache

import torch

from xchm.networks.convlstm import ConvLSTM
from xchm.networks.cpu.bfloat16 import BFloat16Engine, has_bfloat16
from xchm.networks.cpu.engines import Engine
from xchm.networks.cpu.pairs import HAS_PAIRS
from xchm.networks.cpu.sweeping import Int16Engine, WinogradEngine

ROUNDING_ENGINES: list[type[Engine]] = [BFloat16Engine, *[Int16Engine] * HAS_PAIRS]
_racing = threading.Lock()


def fastest_engine(bands: int) -> type[Engine]:
    """The faster engine here, by a short race once a process.

    bfloat16 is anything from slower than float32 (emulated on AVX-512) to many times faster
    (AMX), while Winograd's saving is fixed, so no instruction flag names the winner.
    """
    steady = Int16Engine if HAS_PAIRS else WinogradEngine
    if not has_bfloat16():
        return steady
    with _racing:
        return _race(bands, steady)


@cache
def _race(bands: int, steady: type[Engine]) -> type[Engine]:
    shape = _, height, width = 4, 32, 256
    image = torch.ones(bands, height, width, dtype=torch.float32)
    date = image, image[0] > 0
    network = ConvLSTM.from_seed(bands, 0)

    def seconds(kind: type[Engine]) -> float:
        engine, laps = kind(network), []
        for _ in range(3):
            start = time.perf_counter()
            engine(lambda _: date, shape, (slice(0, height), slice(0, width)))
            laps.append(time.perf_counter() - start)
        return min(laps)

    kinds: list[type[Engine]] = [steady, BFloat16Engine]
    return min(kinds, key=seconds)
