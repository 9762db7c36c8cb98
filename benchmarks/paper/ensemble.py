"""Accuracy by the number of members, over every choice of them (the paper's Table I)."""

from itertools import combinations

import numpy as np
import pandas as pd
from msgspec.structs import replace

import xchm
from benchmarks.data import Finland
from benchmarks.paper.lab import MAE


def run(lab, axes):
    finland = Finland.load()
    model = lab.model("12-dates", finland)
    # Without the floor at zero, the members' mean is the ensemble's.
    alone = replace(
        model.spec, members=1, targets=(replace(model.spec.target, non_negative=False),)
    )
    maps = [finland.predict(xchm.Model.from_members(alone, [w])) for w in model.members()]
    rows = []
    for size in range(1, len(maps) + 1):
        for chosen in combinations(maps, size):
            error = np.mean([m.biomass for m in chosen], 0).clip(min=0) - maps[0].truth.values
            rows.append((size, np.abs(error).mean(), np.sqrt(np.square(error).mean())))
    groups = pd.DataFrame(rows, columns=["members", "MAE", "RMSE"]).groupby("members")
    table = groups.mean().assign(best=groups.MAE.min(), worst=groups.MAE.max())
    axes.fill_between(table.index, table.best, table.worst, alpha=0.2, label="Best to worst choice")
    axes.plot(table.MAE, "o-", label="Mean")
    axes.set(xlabel="Members", ylabel=MAE, title=lab.caption)
    axes.legend(frameon=False)
    return table
