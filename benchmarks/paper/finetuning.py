"""From site a to site b, by the area labelled there (the paper's Table III)."""

from dataclasses import replace

import numpy as np
import pandas as pd

from benchmarks.data import Finland
from benchmarks.paper.lab import MAE
from benchmarks.sizes import sized

SIDES = sized((50, 100, 180), (28,))  # Of a square in the middle of the training columns.


def square(finland, side):
    (labels,) = finland.labels
    top, left = max(len(labels) - side, 0) // 2, (finland.training.stop - side) // 2
    inside = np.zeros(labels.shape, bool)
    inside[top : top + side, left : left + side] = True
    return replace(finland, labels=[labels.where(inside)])


def start_and_tuned(lab, side):
    start = lab.model("a", Finland.load(sites="a"))
    return start, lab.model(f"a-then-b-{side}", square(Finland.load(sites="b"), side), init=start)


def run(lab, axes):
    site, rows = Finland.load(sites="b"), {}
    for side in SIDES:
        start, tuned = start_and_tuned(lab, side)
        models = {"Untuned": start, "Fine-tuned": tuned}
        models["From scratch"] = lab.model(f"b-{side}", square(site, side))
        rows[side**2 / 1e4] = {name: site.score(model)["MAE"] for name, model in models.items()}
    table = pd.DataFrame(rows).T.rename_axis("km²")
    axes.plot(table, "o-", label=list(table))
    axes.set(xlabel="Labelled area at site b, km²", ylabel=MAE, title=lab.caption)
    axes.legend(frameon=False)
    return table
