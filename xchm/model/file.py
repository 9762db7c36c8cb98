"""The model file: safetensors, with the spec as JSON in its header. Nothing in it is executed.

A model's identity is a hash of the spec's text as it was stored. An older file is migrated in
memory, and keeps that text, so it keeps its identity too.
"""

import hashlib
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from xchm.core.files import open_file, public_name, user_path
from xchm.core.remote import TransferError, is_http, request, retry
from xchm.core.validation import quantity_of
from xchm.errors import ModelError
from xchm.model.spec import SENTINEL_2, PlotSpec, Spec
from xchm.options import OPTIONS

FORMAT_VERSION = 2
LARGEST_FILE = 128 * 2**20
_FOREIGN = "Pass a file from model.save()."

Weights = Mapping[str, np.ndarray]


class StoredSpec(NamedTuple):
    """A spec as a file holds it."""

    version: int
    text: bytes

    @classmethod
    def of(cls, spec: Spec | PlotSpec) -> StoredSpec:
        return cls(FORMAT_VERSION, msgspec.json.encode(spec))

    def decode(self) -> Spec | PlotSpec:
        try:
            fields = msgspec.json.decode(self.text, type=dict[str, Any])
            for version in range(self.version, FORMAT_VERSION):
                fields = MIGRATIONS[version](fields)
            return msgspec.convert(fields, Spec | PlotSpec)
        except (msgspec.DecodeError, AttributeError, LookupError, TypeError, ValueError) as error:
            fix = "Upgrade xchm." if "unknown field" in str(error) else _FOREIGN
            raise ValueError(f"its description is invalid ({error}). {fix}") from None


class _Header(msgspec.Struct):
    metadata: dict[str, str] = msgspec.field(name="__metadata__", default_factory=dict)


def checksum(text: bytes, weights: Weights) -> str:
    digest = hashlib.sha256(text)
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].tobytes())
    return digest.hexdigest()


def encode(stored: StoredSpec, weights: Weights) -> bytes:
    metadata = {"xchm_format": str(stored.version), "spec": stored.text.decode()}
    check_storable(weights.values())
    return save(dict(weights), metadata | {"sha256": checksum(stored.text, weights)})


def check_storable(arrays: Collection[np.ndarray]) -> None:
    """Refuse weights that could not be loaded again."""
    size = sum(values.nbytes for values in arrays)
    if size > LARGEST_FILE or not all(np.isfinite(values).all() for values in arrays):
        raise ModelError(
            f"A model's weights must be finite, and take at most {LARGEST_FILE >> 20} MiB. These "
            f"take {size >> 20} MiB. Fit fewer members, or change the network."
        )


def read(source: str | os.PathLike[str]) -> tuple[Spec | PlotSpec, StoredSpec, Weights]:
    name = public_name(source)
    try:
        content = retry(lambda: _content(user_path(source)), OPTIONS["attempts"])
    except TransferError as error:
        raise ModelError(
            f"Can't open the model {name} ({error}). Give the path or URL of a file from "
            "model.save()."
        ) from None
    try:
        return _decode(content)
    except ValueError as error:
        raise ModelError(f"Can't load the model {name}: {error}") from None


def _content(path: str) -> bytes:
    if is_http(path):
        with request("GET", path, OPTIONS["timeout"], stream=True) as response:
            return response.raw.read(LARGEST_FILE + 1, decode_content=True)
    with open_file(path) as file:
        return file.read(LARGEST_FILE + 1)


def _decode(content: bytes) -> tuple[Spec | PlotSpec, StoredSpec, Weights]:
    if len(content) > LARGEST_FILE:
        raise ValueError(f"it is over {LARGEST_FILE >> 20} MiB, which no xchm model is. {_FOREIGN}")
    try:
        weights = load(content)
    except (SafetensorError, KeyError, TypeError) as error:
        raise ValueError(
            f"it is cut short, or not an xchm safetensors file ({error}). Copy it again. {_FOREIGN}"
        ) from None
    header = content[8 : 8 + int.from_bytes(content[:8], "little")]
    metadata = msgspec.json.decode(header, type=_Header).metadata
    if "xchm_format" not in metadata:
        raise ValueError(f"it holds weights, but xchm did not write it. {_FOREIGN}")
    if metadata["xchm_format"] not in map(str, (*MIGRATIONS, FORMAT_VERSION)):
        raise ValueError(
            f"it has format {metadata['xchm_format']!r}, and this xchm reads up to "
            f"{FORMAT_VERSION}. Upgrade xchm."
        )
    text = metadata.get("spec", "").encode()
    if checksum(text, weights) != metadata.get("sha256"):
        raise ValueError("it is damaged: its checksum does not match. Copy it again.")
    if not all(np.isfinite(values).all() for values in weights.values()):
        raise ValueError(f"some of its weights are not finite. {_FOREIGN}")
    stored = StoredSpec(int(metadata["xchm_format"]), text)
    return stored.decode(), stored, weights


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one input and one target, and a second kind of target for drone plots."""
    if "method" in old:
        for target in old["targets"]:
            target["maximum"] = target.pop("ceiling", None)
            target["quantity"] = quantity_of(target["name"], target["units"])
        return old | {"kind": "drone-plots"}
    mean, std = old.pop("scaling")
    optical = {name: old.pop(name) for name in ("level", "slots", "min_slots")}
    optical |= {"name": SENTINEL_2, "sensor": SENTINEL_2, "channels": old.pop("bands")}
    optical |= {"transform": "reflectance", "mean": mean, "std": std}
    target = old.pop("target") | {name: old.pop(name) for name in ("calibration", "correlation")}
    target["quantity"] = quantity_of(target["name"], target["units"])
    radii = {"convlstm": (2, 1), "attention": (2, 0), "mean": (10, 0)}
    old["receptive_radius"], old["radius_per_date"] = radii[old["architecture"]]
    old["applicability"] = old.pop("familiar")
    return old | {"kind": "time-series", "inputs": [optical], "targets": [target]}


# Each turns the fields of its version into those of the next.
MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _from_format_1}
