"""How often ``change`` flags unchanged forest and clear-cuts, on simulated pairs of years.

python -m benchmarks.change [--architecture attention]
"""

import argparse

import numpy as np
import pandas as pd

import xchm
from benchmarks.sizes import SHORT_FIT, sized

SIZE, DATES, PAIRS = sized((256, 12, 3), (64, 4, 1))
FOREST = 5  # Metres.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", default="convlstm")
    cube, height = xchm.sample.forest(SIZE, DATES, seed=0)
    model = cube.chm.fit(height, **vars(parser.parse_args()), **SHORT_FIT)
    rows = {}
    for seed in range(1, PAIRS + 1):  # Other landscapes, with a sixth of their 2.6 ha squares cut.
        felled = (
            np.kron(
                np.random.default_rng(seed).random((SIZE // 16,) * 2) < 1 / 6, np.ones((16, 16))
            )
            > 0
        )
        before, truth = xchm.sample.forest(SIZE, DATES, seed, year=2020 + seed)
        after, _ = xchm.sample.forest(SIZE, DATES, seed, year=2021 + seed, felled=felled)
        flags = after.chm.predict(model).chm.change(before.chm.predict(model)).significant.values
        forest = truth.values >= FOREST
        rows[seed] = {
            "unchanged forest": flags[forest & ~felled].mean(),
            "clear-cuts": flags[forest & felled].mean(),
        }
    table = pd.DataFrame(rows).T
    print(
        "Simulated. Per cent flagged:", (100 * table.T.assign(mean=table.mean())).round(1), sep="\n"
    )


if __name__ == "__main__":
    main()
