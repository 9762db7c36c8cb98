"""Whether a cube suits a model."""

from xchm.errors import CubeError
from xchm.imagery.cube import Cube
from xchm.imagery.slots import Ranking
from xchm.model import Spec


def check_match(cube: Cube, spec: Spec) -> None:
    faults = []
    if missing := [band for band in spec.bands if band not in cube.bands]:
        faults.append(
            f"The model needs the bands {', '.join(missing)}, and the cube has only "
            f"{', '.join(cube.bands)}. Load them, or fit a model on the bands you have."
        )
    if cube.level != spec.level:
        faults.append(
            f"The model was trained on product level {spec.level}, and the cube is {cube.level}. "
            f"Load {spec.level} imagery, or fit a model on {cube.level}."
        )
    if not cube.has_resolution(spec.resolution):
        faults.append(
            f"The model's resolution is {spec.resolution:g} m, and the cube's "
            f"{cube.resolution:g} m. Load it with resolution={spec.resolution:g}."
        )
    if spec.simulated and not cube.simulated:
        faults.append(
            "The model was trained on simulated data, and would map real imagery wrongly. "
            "Fit a model on real labels with ds.chm.fit()."
        )
    if faults:
        raise CubeError("\n".join(faults))


def check_coverage(cube: Cube, spec: Spec, rankings: list[Ranking]) -> None:
    filled = max(sum(map(bool, ranking)) for ranking in rankings)
    if filled < spec.min_slots:
        raise CubeError(
            f"The cube's {len(cube.passes)} dates fill {filled} of the model's {len(spec.slots)} "
            f"slots in the year, and it was validated down to {spec.min_slots}. Load more dates "
            f"between day {spec.slots[0][0]} and day {spec.slots[-1][1]} of the year, or fit a "
            "model on this season."
        )
