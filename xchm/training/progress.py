"""All that a member needs to go on training, and its checkpoint."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from xchm.model.file import checksum
from xchm.training.schedule import Schedule

Arrays = dict[str, np.ndarray]
_GROUPS = "weights", "kept", "optimisers"


@dataclass(frozen=True, eq=False)
class Progress:
    """``kept`` are the weights that validated well last."""

    seed: int
    schedule: Schedule
    weights: Arrays
    kept: Arrays = field(default_factory=dict)
    optimisers: Arrays = field(default_factory=dict)

    def save(self, path: Path) -> None:
        arrays = {f"{g}/{name}": a for g in _GROUPS for name, a in getattr(self, g).items()}
        text = msgspec.json.encode(self.schedule)
        path.write_bytes(
            save(arrays, {"schedule": text.decode(), "sha256": checksum(text, arrays)})
        )

    def resumed(self, path: Path) -> Progress:
        """As the checkpoint has it, if there is one and no power cut has torn it."""
        try:
            with safe_open(path, "numpy") as file:
                arrays, facts = (
                    {key: file.get_tensor(key) for key in file.offset_keys()},
                    file.metadata(),
                )
        except FileNotFoundError, SafetensorError:
            return self
        if checksum(facts["schedule"].encode(), arrays) != facts["sha256"]:
            return self
        groups: dict[str, Arrays] = {group: {} for group in _GROUPS}
        for key, values in arrays.items():
            group, name = key.split("/")
            groups[group][name] = values
        return Progress(self.seed, msgspec.json.decode(facts["schedule"], type=Schedule), **groups)
