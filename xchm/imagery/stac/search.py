"""Find the items of a period: from an API, a static catalogue, files, objects or SAFE products."""

import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pandas as pd
from pystac import Link, STACError, STACTypeError
from pystac.utils import make_absolute_href
from pystac_client import Client, CollectionClient
from pystac_client.exceptions import APIError
from pystac_client.stac_api_io import StacApiIO

from xchm.core.files import public_name, split_member, user_path
from xchm.core.geometry import Area
from xchm.core.parallel import waiting_pool
from xchm.core.remote import TransferError, is_http, redact, request, retry
from xchm.errors import AssetError, XchmError
from xchm.imagery.stac.access import Access, is_remote
from xchm.imagery.stac.providers import PROVIDERS, may_be_product, safe_items

MOST_ITEMS = 100_000
_CATALOGUE_CONNECTIONS = 8
_PAGE = 100  # Earth Search fails on pages over about 250, and Copernicus refuses over 200.
# An item, and the href that its own are relative to.
Found = tuple[Mapping[str, Any], str | None]


@dataclass(frozen=True)
class Query:
    """What to search for. Only an API filters by area and dates, so the caller filters again."""

    collection: str | None
    area: Area | None
    dates: Dates
    ids: frozenset[str] | None
    access: Access

    def items(self, source: Any) -> Iterator[Found]:
        """Give each item of the source once, with the address that its own links start from."""
        seen = set()
        for item, base in self._expand(source):
            key = str(item.get("collection") or ""), str(item.get("id"))
            listed = self.ids is None or key[1] in self.ids
            collected = not self.collection or key[0] in (self.collection, "")
            if listed and collected and key not in seen:
                seen.add(key)
                _check_count(len(seen))
                yield item, base

    def _expand(self, source: Any) -> Iterator[Found]:
        """Give the items of any kind of source that `open_stac` takes."""
        if isinstance(source, str | os.PathLike):
            yield from self._from_href(resolve(user_path(source), None))
        elif isinstance(source, Mapping):
            yield from self._from_content(source, None)
        elif hasattr(source, "url_with_parameters"):  # pystac-client's search
            yield from self._expand(source.items_as_dicts())
        elif isinstance(source, Client) and source.get_search_link():
            yield from self._search(source)
        elif isinstance(source, CollectionClient) and source.get_root().get_search_link():
            yield from self._search(source.get_root(), source.id)
        elif hasattr(source, "get_items"):
            yield from self._expand(source.get_items(recursive=True))
        elif hasattr(source, "assets"):
            yield source.to_dict(transform_hrefs=False), source.get_self_href()
        elif isinstance(source, Iterable) and not isinstance(source, bytes):
            for part in source:
                yield from self._expand(part)
        else:
            raise XchmError(
                f"open_stac takes one of {list(PROVIDERS)}, the URL or path of an API or a "
                f"catalogue, or items; got {type(source).__name__}."
            )

    def _from_href(self, href: str) -> Iterator[Found]:
        if not is_remote(href) and Path(href).exists() and may_be_product(Path(href)):
            yield from ((item, None) for item in safe_items(Path(href)))
        elif is_remote(href) or Path(href).is_file():
            yield from self._from_content(self._read(href), href)
        elif Path(href).is_dir():
            paths = [path for path in sorted(Path(href).rglob("*.json")) if path.is_file()]
            contents = ((self._read(str(path)), str(path)) for path in paths)
            items = [pair for pair in contents if "stac_version" in pair[0] and _is_item(pair[0])]
            # Items beside SAFE products describe those products.
            yield from items or ((item, None) for item in safe_items(Path(href)))
        else:
            raise XchmError(f"{href} does not exist, and is none of {list(PROVIDERS)}.")

    def _from_content(self, content: Mapping[str, Any], base: str | None) -> Iterator[Found]:
        base = base or _own_href(content, None)
        if _is_item(content):
            yield content, base
        elif isinstance(content.get("features"), list | tuple):
            for feature in content["features"]:
                yield feature, _own_href(feature, base)
        elif base and is_http(base) and _links(content, base, "search"):
            yield from self._search(base)
        elif _links(content, base, "items") and (roots := _links(content, base, "root")):
            yield from self._search(roots[0], content["id"])
        elif "links" in content:
            yield from self._walk(content, base)
        else:
            raise XchmError(f"{public_name(base or 'The source')} is no STAC item or catalogue.")

    def _walk(self, root: Mapping[str, Any], base: str | None) -> Iterator[Found]:
        """Walk a static catalogue level by level, and fetch each level's files in parallel."""
        seen, level = {base}, _links(root, base, "child", "item")
        with waiting_pool("catalogue", _CATALOGUE_CONNECTIONS) as pool:
            while level := [href for href in dict.fromkeys(level) if href not in seen]:
                seen.update(level)
                _check_count(len(seen))
                contents, level = zip(pool.map(self._read, level), level, strict=True), []
                for content, href in contents:
                    if _is_item(content):
                        yield content, href
                    else:
                        level += _links(content, href, "child", "item")

    def _read(self, href: str) -> Mapping[str, Any]:
        try:
            content = json.loads(self.access.whole(href))
        except (TransferError, ValueError) as error:
            raise _unreadable(href, error) from None
        return content if isinstance(content, Mapping) else {"features": content}

    def _search(self, api: str | Client, collection: str | None = None) -> Iterator[Found]:
        name = api if isinstance(api, str) else api.self_href
        try:
            if isinstance(api, Client):
                client = api  # A user's own client keeps its headers and signing.
            else:
                client = Client.open(api, stac_io=_RetryingIO(self.access))
                client.add_conforms_to("ITEM_SEARCH")  # It has the link, whatever it declares.
            collection = collection or self.collection or _sentinel_collection(client)
            methods = {link.extra_fields.get("method") for link in client.get_links("search")}
            for box in self.area.boxes() if self.area else [None]:
                search = client.search(
                    method="GET" if methods == {"GET"} else "POST",
                    collections=collection,
                    bbox=box,
                    datetime=str(self.dates) if any(self.dates) else None,
                    limit=_PAGE,
                )
                for item in search.items_as_dicts():
                    yield item, _own_href(item, name)
        except (APIError, KeyError, STACError, STACTypeError, TransferError) as error:
            raise _unreadable(name, error) from None


class Dates(NamedTuple):
    """A range of times in UTC, which includes both ends. None is an open end."""

    first: pd.Timestamp | None
    last: pd.Timestamp | None

    def holds(self, time: Any) -> bool:
        return (self.first or time) <= time <= (self.last or time)

    def __str__(self) -> str:
        return "/".join(f"{end.isoformat()}Z" if end else ".." for end in self)


def read_dates(datetime: Any) -> Dates:
    """Read the ``datetime`` argument. A year, a month or a day stands for all of it.

    >>> print(read_dates("2023-04/2023-09"))
    2023-04-01T00:00:00Z/2023-09-30T23:59:59.999999Z
    """
    if isinstance(datetime, slice):
        datetime = datetime.start, datetime.stop
    ends = list(datetime) if isinstance(datetime, list | tuple) else str(datetime).split("/")
    try:
        first, last = ends * 2 if len(ends) == 1 else ends
        dates = Dates(_period(first, "start"), _period(last, "end"))
    except ValueError:
        raise XchmError(
            f"Can't read datetime={datetime!r}. Write the year first, as in '2023', '2023-06' or "
            "'2023-04-15/2023-10-15'."
        ) from None
    if dates.first and dates.last and dates.first > dates.last:
        raise XchmError(f"datetime={datetime!r} ends before it starts. Swap the two.")
    return dates


def _period(end: Any, how: str) -> pd.Timestamp | None:
    text = str(end).strip()
    if text in ("None", "", ".."):
        return None
    if re.fullmatch(r"\d{4}(-\d\d?){0,2}", text):
        return pd.Period(text).to_timestamp(how=how).floor("us")
    return pd.to_datetime(text, format="ISO8601", utc=True).tz_localize(None)


def resolve(href: str, base: str | None) -> str:
    """Give a URL or an absolute path. As in pystac, "/data/a.tif" is always a local file."""
    if href.startswith("file:"):
        return url2pathname(urlsplit(href).path)
    if is_remote(href) or split_member(href):
        return href
    if base and is_remote(base) and not Path(href).is_absolute():
        return make_absolute_href(href, public_name(base))
    return os.path.abspath(Path(base or "").parent / href)  # noqa: PTH100


def _is_item(content: Mapping[str, Any]) -> bool:
    return content.get("type") == "Feature" or content.keys() >= {"properties", "assets"}


def _links(content: Any, base: str | None, *relations: str) -> list[str]:
    try:
        links = content.get("links") or []
        return [resolve(link["href"], base) for link in links if link["rel"] in relations]
    except (AttributeError, KeyError, TypeError) as error:
        raise XchmError(
            f"{public_name(base or 'The source')} is not valid STAC: {error!r}."
        ) from None


def _own_href(content: Any, base: str | None) -> str | None:
    return next(iter(_links(content, base, "self")), base)


def _unreadable(href: str, error: Exception) -> AssetError:
    return AssetError(
        f"Can't read the catalogue {public_name(href)} ({redact(error)}). Check the address, or "
        "try again later."
    )


def _check_count(count: int) -> None:
    if count > MOST_ITEMS:
        raise XchmError(
            f"The search finds over {MOST_ITEMS:,} items. Narrow bbox= or datetime=, and map the "
            "parts one by one."
        )


def _sentinel_collection(client: Client) -> str | None:
    """Choose the API's collection when the user named none."""
    with warnings.catch_warnings(action="ignore"):  # It warns of an API without the listing.
        try:
            names = [found.id for found in client.get_collections()]
        except STACError, STACTypeError, KeyError, TransferError:
            return None
    if "sentinel-2-l2a" in names:
        return "sentinel-2-l2a"
    if len(names) > 1:
        raise XchmError(f"The API has several collections. Pass collection=, one of {names}.")
    return next(iter(names), None)


class _RetryingIO(StacApiIO):
    """A connection for pystac-client that uses our retries and rate limits."""

    def __init__(self, access: Access) -> None:
        super().__init__()
        self._access = access

    def request(
        self,
        href: str,
        method: str | None = None,
        headers: dict[str, str] | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> str:
        verb = (method or "GET").upper()
        options = {"params" if verb == "GET" else "json": parameters, "headers": headers}
        timeout, attempts = self._access.timeout, self._access.attempts
        return retry(lambda: request(verb, href, timeout, **options).content.decode(), attempts)

    def get_pages(
        self, url: str, method: str | None = None, parameters: dict[str, Any] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Unlike the base class, go on past an empty page, and refuse to run in a circle."""
        page = self.read_json(url, method=method, parameters=parameters)
        followed: set[str] = set()
        _check_count(page.get("numberMatched") or 0)
        while True:
            if page.get("features") or page.get("collections"):
                yield page
            link = next((link for link in page.get("links", []) if link["rel"] == "next"), None)
            if link is None or (not page.get("features") and str(link) in followed):
                return
            if str(link) in followed or len(followed) > MOST_ITEMS // 10:
                raise TransferError("its pages never end")
            followed.add(str(link))
            page = self.read_json(Link.from_dict(link), parameters=parameters)
