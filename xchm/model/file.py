"""The model file: safetensors, with the spec as JSON in its header. Nothing in it is executed."""

import hashlib
import os
from collections.abc import Mapping

import msgspec
import numpy as np

from xchm.core.files import open_file, public_name, user_path
from xchm.core.remote import TransferError, is_http, request, retry
from xchm.errors import ModelError
from xchm.model.spec import PlotSpec, Spec
from xchm.options import OPTIONS

FORMAT_VERSION = 1
LARGEST_FILE = 128 * 2**20

Weights = Mapping[str, np.ndarray]


class _Header(msgspec.Struct):
    metadata: dict[str, str] = msgspec.field(name="__metadata__", default_factory=dict)


def checksum(spec_json: bytes, weights: Weights) -> str:
    digest = hashlib.sha256(spec_json)
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].tobytes())
    return digest.hexdigest()


def to_json(spec: Spec | PlotSpec) -> bytes:
    return msgspec.json.encode(spec)


def encode(spec: Spec | PlotSpec, weights: Weights) -> bytes:
    from safetensors.numpy import save

    text = to_json(spec)
    metadata = {"xchm_format": str(FORMAT_VERSION), "spec": text.decode()}
    return save(dict(weights), metadata | {"sha256": checksum(text, weights)})


def read(source: str | os.PathLike[str]) -> tuple[Spec | PlotSpec, Weights]:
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


def _decode(content: bytes) -> tuple[Spec | PlotSpec, Weights]:
    from safetensors import SafetensorError
    from safetensors.numpy import load

    foreign = "Pass a file from model.save()."
    if len(content) > LARGEST_FILE:
        raise ValueError(f"it is over {LARGEST_FILE >> 20} MiB, which no xchm model is. {foreign}")
    try:
        weights = load(content)
    except (SafetensorError, KeyError, TypeError) as error:
        raise ValueError(
            f"it is cut short, or not an xchm safetensors file ({error}). Copy it again. {foreign}"
        ) from None
    header = content[8 : 8 + int.from_bytes(content[:8], "little")]
    metadata = msgspec.json.decode(header, type=_Header).metadata
    if "xchm_format" not in metadata:
        raise ValueError(f"it holds weights, but xchm did not write it. {foreign}")
    if metadata["xchm_format"] != str(FORMAT_VERSION):
        raise ValueError(
            f"it has format {metadata['xchm_format']!r}, and this xchm reads {FORMAT_VERSION}. "
            "Upgrade xchm."
        )
    text = metadata.get("spec", "").encode()
    if checksum(text, weights) != metadata.get("sha256"):
        raise ValueError("it is damaged: its checksum does not match. Copy it again.")
    if not all(np.isfinite(values).all() for values in weights.values()):
        raise ValueError(f"some of its weights are not finite. {foreign}")
    try:
        is_of_plots = "method" in msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        return msgspec.json.decode(text, type=PlotSpec if is_of_plots else Spec), weights
    except msgspec.DecodeError as error:
        raise ValueError(f"its description is invalid ({error}). {foreign}") from None
