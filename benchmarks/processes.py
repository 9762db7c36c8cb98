"""Run something in a new process, and read its peak memory."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import xchm


def peak_megabytes():
    """Of this process so far. ru_maxrss would count its parent's too."""
    status = Path("/proc/self/status").read_text()
    return round(int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6)


def alone(function, *arguments):
    """The result and the peak resident MB of a call in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, *arguments).result()


def _measured(function, *arguments):
    xchm.set_options(progress=False)
    return function(*arguments), peak_megabytes()
