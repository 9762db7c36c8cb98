"""What the user asks to hold out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xchm.errors import XchmError
from xchm.grid import Grid
from xchm.training.recipe import check_range

HELD_OUT = "validation", "test"


@dataclass(frozen=True)
class Rule:
    """``areas`` are the user's own, by the part that they hold. ``buffer`` is in metres."""

    kind: str
    buffer: float | None = None
    areas: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, split: Any, buffer: float | None) -> Rule:
        from xchm.imagery.stac.area import read_area

        buffer = None if buffer is None else check_range("buffer", buffer, 0.0, 5000.0)
        if isinstance(split, str) and split.isalpha():
            if split not in ("blocks", "random"):
                raise XchmError(f"split= must be 'blocks', 'random' or polygons; got {split!r}.")
            return cls(split, buffer)
        named = split if isinstance(split, Mapping) and "type" not in split else {"test": split}
        if "test" not in named or named.keys() - HELD_OUT:
            raise XchmError(f"split= takes 'test' and perhaps 'validation'; got {list(named)}.")
        try:
            areas = {part: read_area(None, shapes) for part, shapes in named.items()}
        except XchmError as error:
            raise XchmError(str(error).replace("geometry=", "split=")) from None
        if not all(area and area.outlined for area in areas.values()):
            raise XchmError(f"split= must be 'blocks', 'random' or polygons; got {split!r}.")
        return cls("polygons", buffer, areas)

    def inside(self, part: str, grid: Grid) -> np.ndarray:
        from rasterio.features import geometry_mask

        assert grid.crs is not None
        if part not in self.areas:
            return np.zeros(grid.shape, bool)
        shape = self.areas[part].to(grid.crs.to_string())
        return geometry_mask([shape], grid.shape, grid.transform, invert=True)
