"""Keep tokens and passwords out of logs and messages."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote, unquote

# These write signed URLs, keys or session tokens into their records.
_TALKATIVE = (
    "urllib3.connection urllib3.connectionpool urllib3.poolmanager urllib3.util.retry "
    "pystac_client.stac_api_io fsspec.http s3fs botocore.auth botocore.endpoint botocore.hooks "
    "botocore.parsers aiobotocore.endpoint aiobotocore.hooks aiobotocore.parsers"
)
_SHORTEST_SECRET = 6  # Shorter values, such as the r of sp=r, occur in any text.
_hushed: ContextVar[bool] = ContextVar("hushed", default=False)
_secrets: frozenset[str] = frozenset()
_registering = threading.Lock()


def redact(text: object) -> str:
    """Drop queries and passwords from the URLs in a message.

    >>> redact("Can't get https://me:password@example.org/a.tif?sig=secret today")
    "Can't get https://example.org/a.tif today"
    """
    return re.sub(r"\?\S+|(?<=://)[^/\s]*@", "", str(text))


def secrets_in(url: str) -> frozenset[str]:
    """The password and the query's values, in each way that a library may spell them."""
    values = re.findall(r"://[^/:@]*:([^/@]*)@", url)
    values += [part.split("=", 1)[-1] for part in url.partition("?")[2].split("&")]
    spellings = (s for v in values for s in (v, unquote(v), quote(unquote(v), safe="")))
    return frozenset(text for text in spellings if len(text) >= _SHORTEST_SECRET)


def masked(text: str, secrets: frozenset[str]) -> str:
    """Replace each secret in the text with stars.

    >>> masked("The key s3cr3t is wrong", secrets_in("https://example.org/?key=s3cr3t"))
    'The key *** is wrong'
    """
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def hide_from_logs(url: str) -> None:
    """Mask this URL's secrets in every log record from now on.

    GDAL, xarray and fsspec log a URL from many loggers, and again whenever a lazy array is read.
    A filter covers one logger only, so the records are changed where they are made.
    """
    global _secrets
    with _registering:
        found = secrets_in(url)
        if found and not _secrets:
            _mask_new_records()
        _secrets |= found


def _mask_new_records() -> None:
    make_record = logging.getLogRecordFactory()

    def make_masked_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        try:
            message = record.getMessage()
        except TypeError, ValueError:  # The handler will report this broken record.
            return record
        if (safe := masked(message, _secrets)) != message:
            record.msg, record.args = safe, ()
        return record

    logging.setLogRecordFactory(make_masked_record)


@contextmanager
def hushed() -> Iterator[None]:
    """Drop what the libraries log about our own calls, and nothing else."""
    for name in _TALKATIVE.split():
        logging.getLogger(name).addFilter(_is_audible)
    token = _hushed.set(True)
    try:
        yield
    finally:
        _hushed.reset(token)


def _is_audible(_: logging.LogRecord) -> bool:
    return not _hushed.get()
