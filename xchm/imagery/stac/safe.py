"""Describe a SAFE product, as ESA delivers it, by a STAC item. It may be a folder or a zip file."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree
from zipfile import BadZipFile

from xchm.errors import AssetError
from xchm.files import open_file, zip_members

_METADATA = re.compile(r"MTD_MSIL(1C|2A)\.xml")
_PROPERTIES = {
    "datetime": "PRODUCT_START_TIME",
    "s2:product_type": "PRODUCT_TYPE",
    "s2:processing_baseline": "PROCESSING_BASELINE",
    "s2:generation_time": "GENERATION_TIME",
    "eo:cloud_cover": "Cloud_Coverage_Assessment",
}


def may_be_product(path: Path) -> bool:
    return path.suffix.lower() in (".safe", ".zip") or bool(_METADATA.fullmatch(path.name))


def safe_items(path: Path) -> Iterator[dict[str, Any]]:
    """Give an item for each product that is this path, or that lies anywhere under it."""
    found = False
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.suffix.lower() == ".zip" and file.is_file():
            names = _members(file)
        else:
            names = [file.as_posix()]
        for name in names:
            if _METADATA.fullmatch(PurePosixPath(name).name):
                found = True
                yield _item(name)
        if file.suffix.lower() == ".safe" and file.is_dir() and not any(file.rglob("MTD_MSIL*")):
            raise _not_whole(file, "it has no MTD_MSIL1C.xml or MTD_MSIL2A.xml")
    if not found and may_be_product(path):
        raise _not_whole(path, "it has no MTD_MSIL1C.xml or MTD_MSIL2A.xml")


def _members(file: Path) -> list[str]:
    try:
        return zip_members(str(file))
    except BadZipFile as error:
        raise _not_whole(file, error) from None


def _item(metadata: str) -> dict[str, Any]:
    folder = metadata.rpartition("/")[0]
    try:
        with open_file(metadata) as file:
            root = ElementTree.parse(file).getroot()
    except (OSError, BadZipFile, ElementTree.ParseError) as error:
        raise _not_whole(folder, error) from None
    properties = {key: root.findtext(f".//{{*}}{tag}") for key, tag in _PROPERTIES.items()}
    if (datatake := root.find(".//{*}Datatake")) is not None:
        properties["s2:datatake_id"] = datatake.get("datatakeIdentifier")
    assets = {}
    for image in root.iterfind(".//{*}IMAGE_FILE"):
        # A name is the tile, the time and the band, as in T33TWM_20230501T100000_B04_10m.
        band = re.search(r"_([A-Z0-9]{3}(_\d+m)?)$", relative := (image.text or "").strip())
        if band and ".." not in relative:
            assets[band[1]] = {"href": f"{folder}/{relative}.jp2"}
    if not assets or not properties["datetime"]:
        raise _not_whole(folder, "its metadata lists no time or no images")
    name = root.findtext(".//{*}PRODUCT_URI") or PurePosixPath(folder).name
    return {
        "type": "Feature",
        "id": name.removesuffix(".SAFE"),
        "properties": properties,
        "assets": assets,
    }


def _not_whole(place: object, cause: object) -> AssetError:
    return AssetError(f"{place} is no whole SAFE product ({cause}). Download it again.")
