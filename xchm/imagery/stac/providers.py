"""Handle what differs between providers: addresses, credentials, and Copernicus's SAFE format.

docs/stac.md gives the sources.
"""

import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from xml.etree import ElementTree
from zipfile import BadZipFile

from xchm.core.files import open_file, public_name, zip_members
from xchm.core.remote import TransferError, request
from xchm.errors import AssetError, XchmError

_SAFE_METADATA = re.compile(r"MTD_MSIL(1C|2A)\.xml")
_SAFE_PROPERTIES = {
    "datetime": "PRODUCT_START_TIME",
    "s2:product_type": "PRODUCT_TYPE",
    "s2:processing_baseline": "PROCESSING_BASELINE",
    "s2:generation_time": "GENERATION_TIME",
    "eo:cloud_cover": "Cloud_Coverage_Assessment",
}
PLANETARY_HOST = "sentinel2l2a01.blob.core.windows.net"
_ALIASES = {"copernicus": "cdse", "copernicus-data-space": "cdse"}
_TOKENS = "https://planetarycomputer.microsoft.com/api/sas/v1/token"
_CDSE_BUCKET, _CDSE_ENDPOINT = "s3://eodata/", "https://eodata.dataspace.copernicus.eu"
_L1C_BUCKET, _L2A_BUCKET = "s3://sentinel-s2-l1c/", "s3://sentinel-s2-l2a/"
_PAYING = (
    "Its bucket charges the reader's AWS account. To accept that, pass "
    "storage_options={'requester_pays': True} or set AWS_REQUEST_PAYER=requester."
)

_tokens: dict[str, tuple[str, float]] = {}
_renewing = threading.Lock()


class Provider(NamedTuple):
    url: str
    collections: tuple[str, ...]  # The default comes first.


PROVIDERS = {
    "earth-search": Provider(
        "https://earth-search.aws.element84.com/v1",
        ("sentinel-2-l2a", "sentinel-2-c1-l2a", "sentinel-2-l1c"),
    ),
    "planetary-computer": Provider(
        "https://planetarycomputer.microsoft.com/api/stac/v1", ("sentinel-2-l2a",)
    ),
    "cdse": Provider(
        "https://stac.dataspace.copernicus.eu/v1", ("sentinel-2-l2a", "sentinel-2-l1c")
    ),
}


def provider_name(source: object) -> str | None:
    """Give the provider's key in `PROVIDERS`, or None if the source names no provider."""
    name = re.sub("[_ ]", "-", source.strip().lower()) if isinstance(source, str) else ""
    return name if name in PROVIDERS else _ALIASES.get(name)


def preset_collection(name: str, collection: str | None, options: Mapping[str, Any]) -> str:
    """Check a provider's collection, and give its full name for a short one such as "c1-l2a"."""
    known = PROVIDERS[name].collections
    full = "sentinel-2-" + (collection or known[0]).lower().removeprefix("sentinel-2-")
    if full not in known:
        raise XchmError(f"{name} has no collection {collection!r}. Choose from {list(known)}.")
    paying = storage_for(_L1C_BUCKET, options).get("requester_pays")
    if (name, full) == ("earth-search", "sentinel-2-l1c") and not paying:
        raise XchmError(f"Earth Search's {full} is not free. {_PAYING}")
    return full


def mend_href(href: str, level: str | None) -> str:
    """Correct a file's address if it names the wrong bucket or holds an old token."""
    if level == "L1C" and href.startswith(_L2A_BUCKET):
        return _L1C_BUCKET + href.removeprefix(_L2A_BUCKET)  # Earth Search, before July 2023.
    # A token from the time of the search would expire during the run.
    return public_name(href) if is_planetary(href) else href


def is_planetary(href: str) -> bool:
    return PLANETARY_HOST in href and urlsplit(href).netloc == PLANETARY_HOST


def is_copernicus(href: str) -> bool:
    return href.startswith(_CDSE_BUCKET)


def connection_limit(href: str) -> int:
    return 4 if is_copernicus(href) else 16


def storage_for(href: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Give fsspec's options. The user's come first, then GDAL's variables, then our defaults."""
    if not href.startswith("s3://"):
        return dict(options)
    env = os.environ
    found: dict[str, Any] = {}
    if env.get("AWS_REQUEST_PAYER", "").lower() == "requester":
        found["requester_pays"] = True
    if env.get("AWS_NO_SIGN_REQUEST", "").upper() in ("YES", "TRUE", "ON", "1"):
        found["anon"] = True
    stated = {"AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"} & env.keys()
    if not stated and "endpoint_url" not in options.get("client_kwargs", {}):
        if endpoint := env.get("AWS_S3_ENDPOINT"):
            scheme = "http://" if env.get("AWS_HTTPS", "").upper() == "NO" else "https://"
            found["endpoint_url"] = endpoint if "://" in endpoint else scheme + endpoint
        elif href.startswith(_CDSE_BUCKET):
            found |= {"endpoint_url": _CDSE_ENDPOINT, "client_kwargs": {"region_name": "default"}}
    return found | dict(options)


def access_advice(href: str) -> str:
    """Say what the user can do when access to a file is refused."""
    if href.startswith((_L1C_BUCKET, _L2A_BUCKET)):
        return _PAYING
    if href.startswith(_CDSE_BUCKET):
        return "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY to your Copernicus S3 keys."
    if href.startswith("s3://"):
        return "Check your AWS credentials; for a public bucket, set AWS_NO_SIGN_REQUEST=YES."
    return "If it needs a token, pass sign=, a function from an href to a signed one."


def sign_planetary(href: str, refused: str | None, timeout: float) -> str:
    """Add Planetary Computer's token. It is renewed if it expires soon or was ``refused``."""
    parts = urlsplit(href)
    account, container = parts.netloc.split(".")[0], parts.path.split("/")[1]
    source = f"{os.environ.get('PC_SDK_SAS_URL', _TOKENS)}/{account}/{container}"
    with _renewing:
        token, expiry = _tokens.get(source, ("", 0.0))
        if expiry < time.time() + 60 or refused == f"{href}?{token}":
            key = os.environ.get("PC_SDK_SUBSCRIPTION_KEY")
            headers = {"Ocp-Apim-Subscription-Key": key} if key else {}
            try:
                answer = request("GET", source, timeout, headers=headers).json()
            except TransferError as error:
                if error.transient:
                    raise
                # Without its status, since the file itself is not gone.
                raise TransferError(f"the token service answers {error}") from None
            token = answer["token"]
            _tokens[source] = token, datetime.fromisoformat(answer["msft:expiry"]).timestamp()
    return f"{href}?{token}"


def may_be_product(path: Path) -> bool:
    """Say whether the name suggests a SAFE product."""
    return path.suffix.lower() in (".safe", ".zip") or bool(_SAFE_METADATA.fullmatch(path.name))


def safe_items(path: Path) -> Iterator[dict[str, Any]]:
    """Give an item for each product that is this path, or that lies anywhere under it."""
    found = False
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        is_zip = file.suffix.lower() == ".zip" and file.is_file()
        try:
            names = zip_members(str(file)) if is_zip else [file.as_posix()]
        except BadZipFile as error:
            raise _incomplete_product(file, error) from None
        for name in names:
            if _SAFE_METADATA.fullmatch(PurePosixPath(name).name):
                found = True
                yield _safe_item(name)
        if file.suffix.lower() == ".safe" and file.is_dir() and not any(file.rglob("MTD_MSIL*")):
            raise _incomplete_product(file, "it has no MTD_MSIL1C.xml or MTD_MSIL2A.xml")
    if not found and may_be_product(path):
        raise _incomplete_product(path, "it has no MTD_MSIL1C.xml or MTD_MSIL2A.xml")


def _safe_item(metadata: str) -> dict[str, Any]:
    """Make a STAC item from the metadata file of a SAFE product."""
    folder = metadata.rpartition("/")[0]
    try:
        with open_file(metadata) as file:
            root = ElementTree.parse(file).getroot()
    except (OSError, BadZipFile, ElementTree.ParseError) as error:
        raise _incomplete_product(folder, error) from None
    properties = {key: root.findtext(f".//{{*}}{tag}") for key, tag in _SAFE_PROPERTIES.items()}
    if (datatake := root.find(".//{*}Datatake")) is not None:
        properties["s2:datatake_id"] = datatake.get("datatakeIdentifier")
    assets = {}
    for image in root.iterfind(".//{*}IMAGE_FILE"):
        # A name is the tile, the time and the band, as in T33TWM_20230501T100000_B04_10m.
        band = re.search(r"_([A-Z0-9]{3}(_\d+m)?)$", relative := (image.text or "").strip())
        if band and ".." not in relative:
            assets[band[1]] = {"href": f"{folder}/{relative}.jp2"}
    if not assets or not properties["datetime"]:
        raise _incomplete_product(folder, "its metadata lists no time or no images")
    name = (root.findtext(".//{*}PRODUCT_URI") or PurePosixPath(folder).name).removesuffix(".SAFE")
    return {"type": "Feature", "id": name, "properties": properties, "assets": assets}


def _incomplete_product(place: object, cause: object) -> AssetError:
    return AssetError(f"{place} is no whole SAFE product ({cause}). Download it again.")
