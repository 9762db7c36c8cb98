"""What a map's target may be called."""

import re

from xchm.errors import LabelError

_TAKEN = {"variance", "aleatoric", "epistemic", "n_obs", "unfamiliar"}
_TAKEN |= {"x", "y", "year", "spatial_ref"}
_KINDS = r"(canopy|tree|forest|stand|vegetation|top|topof|mean|max|dominant|loreys?|lidar|gedi)*"
_HEIGHT = re.compile(rf"({_KINDS}(heights?|chm){_KINDS}(p?\d+)?|rh\d+|hdom)(m|met(re|er)s)?")


def is_height(target: str) -> bool:
    """Say whether a target is the height of trees, which has units and limits that we know.

    >>> is_height("canopy_height"), is_height("CHM"), is_height("height_growth")
    (True, True, False)
    """
    return bool(_HEIGHT.fullmatch(target.lower().replace("_", "")))


def check_target_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d]\w{0,99}", name) or name in _TAKEN:
        raise LabelError(
            f"target={name!r:.100} can't name a map's variable. Use up to 100 letters, digits and "
            f"underscores, and none of {sorted(_TAKEN)}."
        )
