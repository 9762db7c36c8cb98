"""What a map's target may be called."""

import re

from xchm.errors import LabelError

_TAKEN = {"variance", "aleatoric", "epistemic", "n_obs", "unfamiliar"}
_TAKEN |= {"x", "y", "year", "spatial_ref"}


def check_target_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d]\w{0,99}", name) or name in _TAKEN:
        raise LabelError(
            f"target={name!r:.100} can't name a map's variable. Use up to 100 letters, digits and "
            f"underscores, and none of {sorted(_TAKEN)}."
        )
