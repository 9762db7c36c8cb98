"""The model and its file."""

from xchm.model.ensemble import Model
from xchm.model.spec import Spec, Target

__all__ = ["Model", "Spec", "Target"]
