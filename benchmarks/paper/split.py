"""Random against geographic splits (the paper's Table III), on the same pixels.

A strip is scored once from beside it, and once as a chessboard whose other squares are trained
on, with no buffer, as random tiles are. That trains on the strip, so it is the one for tuning.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from benchmarks.data import Finland, errors
from benchmarks.paper.lab import MAE
from benchmarks.sizes import sized


def chessboard(lab, finland, side):
    rows, columns = np.indices(finland.labels[0].shape)
    colour = (rows // side + (columns - finland.scored.start) // side) % 2
    maps = []
    for hidden in 0, 1:
        shown = (colour != hidden) | (columns < finland.training.stop)
        labels = [site.where(shown) for site in finland.labels]
        mixed = replace(finland, labels=labels, training=slice(0, finland.scored.stop))
        maps.append(finland.predict(lab.model(f"chessboard-{side}-{hidden}", mixed)))
    first = np.tile(colour[:, finland.scored] == 0, len(finland.labels))
    return errors(maps[0].where(first, maps[1]).assign_attrs(maps[0].attrs))


def run(lab, axes):
    finland = Finland.load("tuning")
    rows = {f"{side} px tiles": chessboard(lab, finland, side) for side in sized((8, 48), (8,))}
    rows["geographic"] = finland.score(lab.model("tuning", finland))
    table = pd.DataFrame(rows).T.rename_axis("split")
    axes.bar_label(axes.bar(table.index, table.MAE, 0.6), fmt="%.1f")
    axes.set(ylabel=MAE, title=lab.caption)
    return table
