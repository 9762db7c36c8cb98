"""Simulated archives that cost as much to read as real ones."""

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter

from tests.catalogues import METRES, make_item, write_item
from xchm.imagery.sentinel2 import BANDS

L2A = [band for band in BANDS if band != "B10"]
_BLOCKS = {10: 1024, 20: 512, 60: 256}


def texture(side, seed):
    """Deflate stores it in 1.4 bytes a pixel."""
    generator = np.random.default_rng(seed)
    smooth = gaussian_filter(generator.standard_normal((side, side), np.float32), 3)
    noise = generator.standard_normal((side, side), np.float32)
    return (1500 + 3000 * smooth + 40 * noise).clip(1).astype(np.uint16)


def write_archive(folder, side, dates, bands=L2A):
    """COGs at the bands' own resolutions. Dates are hard links to the first one's files."""
    for seed, band in enumerate(bands):
        metres = METRES.get(band, 10)
        layer = {band: texture(-(-side * 10 // metres), seed)}
        write_item(folder, "files", "2023", layer, blocksize=_BLOCKS[metres], nodata=0)
    items = []
    for i in range(dates):
        (folder / f"day{i}").mkdir()
        hrefs = {band: folder / f"day{i}" / f"{band}.tif" for band in bands}
        for path in hrefs.values():
            path.hardlink_to(folder / "files" / path.name)
        time = pd.Timestamp("2023-01-03T10:00") + pd.Timedelta(days=i * (360 // dates))
        baseline = {"s2:processing_baseline": "05.00", "xchm:simulated": True}
        items.append(make_item(f"day{i}", time, hrefs, (side, side), properties=baseline))
    return items
