"""Send requests at a safe pace, repeat those that fail, and keep secrets out of logs."""

import logging
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import count
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

if TYPE_CHECKING:
    from requests import Response


FIRST_WAIT = 0.1
_MOST_DOUBLINGS = 10  # The longest wait of our own is then 102 s.
_LONGEST_RETRY_AFTER = 3600.0
_NOTICEABLE_WAIT = 15.0
_THROTTLING = {429, 503, 504}
_TRANSIENT_STATUSES = _THROTTLING | {408, 425, 500, 502, 520, 521, 522, 523, 524}
_EXPLAINED = {400, 422}  # The body of these says what was wrong with the request.
_PATH_ERRORS = FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError
_PERMANENT_ERRORS = (*_PATH_ERRORS, PermissionError, ImportError, TypeError, ValueError)
COPERNICUS = "dataspace.copernicus.eu"
_COPERNICUS_INTERVAL = 60 / 1800  # It allows 2,000 requests a minute.
_local = threading.local()

# These loggers write signed URLs, keys or session tokens into their records.
_LOGGERS_WITH_SECRETS = (
    "urllib3.connection urllib3.connectionpool urllib3.poolmanager urllib3.util.retry "
    "pystac_client.stac_api_io fsspec.http s3fs botocore.auth botocore.endpoint botocore.hooks "
    "botocore.parsers aiobotocore.endpoint aiobotocore.hooks aiobotocore.parsers"
)
_SHORTEST_SECRET = 6  # Shorter values, such as the r of sp=r, occur in any text.
_suppressed: ContextVar[bool] = ContextVar("suppressed", default=False)
_secrets: frozenset[str] = frozenset()
_registering = threading.Lock()


class TransferError(OSError):
    """A request failed. The text holds no secret.

    ``transient`` says whether another attempt may succeed, and ``wait`` is the number of seconds
    that the server asked for. A file that does not exist has the ``status`` 404 in any store.
    """

    def __init__(
        self, cause: str, transient: bool = False, status: int = 0, wait: float = 0
    ) -> None:
        super().__init__(cause)
        self.transient, self.status, self.wait = transient, status, wait


def request(method: str, url: str, timeout: float, **options: Any) -> Response:
    """Send one request, on a connection that this thread keeps open. It is not repeated."""
    import requests

    if getattr(_local, "process", None) != os.getpid():
        _local.session, _local.process = requests.Session(), os.getpid()
    host = pacer(urlsplit(url).netloc.rpartition("@")[2])
    host.wait()
    response = _local.session.request(method, url, timeout=timeout, **options)
    if (status := response.status_code) < 400:
        return response
    with response:
        cause = f"HTTP {status}"
        if status in _EXPLAINED:
            body = next(response.iter_content(2000), b"").decode(errors="replace")
            cause += f": {' '.join(mask_secrets(redact(body), secrets_in(url)).split())[:400]}"
    wait = _retry_after_seconds(response.headers.get("Retry-After"))
    if status in _THROTTLING and wait <= _LONGEST_RETRY_AFTER:
        host.pause(wait)  # The server means all threads, not only this one.
    raise TransferError(cause.removesuffix(": "), status in _TRANSIENT_STATUSES, status, wait)


def is_http(href: str) -> bool:
    return href.lower().startswith(("http://", "https://"))


def filesystem(url: str, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """Give fsspec's filesystem and path. Listings aren't cached, as other processes write too."""
    import fsspec

    return fsspec.url_to_fs(url, **{"use_listings_cache": False, **(options or {})})


def retry[T](action: Callable[[], T], attempts: int) -> T:
    """Repeat ``action`` after transient errors, and wait twice as long each time.

    A server that throttles gets twice as many attempts, because throttling lasts for minutes.
    """
    for attempt in count(1):
        try:
            return attempt_once(action)
        except TransferError as error:
            allowed = 2 * attempts - 1 if error.status in _THROTTLING else attempts
            if not error.transient or attempt >= allowed:
                raise
            if error.wait > _LONGEST_RETRY_AFTER:
                cause = f"{error}, and the server asks to wait {error.wait / 3600:.1f} hours"
                raise TransferError(cause, True, error.status) from None
            ours = FIRST_WAIT * 2 ** min(attempt - 1, _MOST_DOUBLINGS) * random.uniform(0.5, 1)
            wait = max(error.wait, ours)
            if wait >= _NOTICEABLE_WAIT:
                _announce_wait(str(error), int(time.monotonic() // 60))
            time.sleep(wait)
    raise AssertionError("count() never ends")


def attempt_once[T](action: Callable[[], T]) -> T:
    """Call ``action`` with the libraries' logs suppressed. Raise any error as `TransferError`."""
    with suppress_logs():
        try:
            return action()
        except TransferError:
            raise
        except Exception as error:
            fault = _as_transfer_error(error)
    raise fault  # Out here, so that no traceback keeps the original.


@cache
def _announce_wait(cause: str, minute: int) -> None:
    """Log the wait once a minute, however many threads are waiting."""
    logging.getLogger("xchm").warning("The server is busy (%s). Waiting to try again.", cause)


def _as_transfer_error(error: Exception) -> TransferError:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return TransferError(
            "the server's certificate can't be verified; if your network inspects traffic, set "
            "REQUESTS_CA_BUNDLE and AWS_CA_BUNDLE to the file of its certificate"
        )
    name = type(error).__name__
    # s3fs keeps the server's answer in the cause of its error.
    answer = getattr(error.__cause__, "response", None)
    facts = answer.get("ResponseMetadata", {}) if isinstance(answer, Mapping) else {}
    status = 404 if isinstance(error, FileNotFoundError) else facts.get("HTTPStatusCode", 0)
    permanent = isinstance(error, _PERMANENT_ERRORS) or "Credentials" in name
    wait = _retry_after_seconds(facts.get("HTTPHeaders", {}).get("retry-after"))
    return TransferError(f"{name}: {redact(error)}"[:300], not permanent, status, wait)


def _retry_after_seconds(retry_after: str | None) -> float:
    """Read a Retry-After header, which holds a number of seconds or a date."""
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    try:
        return Retry().parse_retry_after(retry_after or "0")
    except InvalidHeader:
        return 0.0


class Pacer:
    """A rate limit for the requests that all threads of this process send to one host."""

    def __init__(self, interval: float) -> None:
        self._interval, self._next, self._lock = interval, 0.0, threading.Lock()

    def wait(self) -> None:
        """Wait until the next request may be sent."""
        with self._lock:
            now = time.monotonic()
            turn = max(self._next, now)
            self._next = turn + self._interval
        if turn > now:
            time.sleep(turn - now)

    def pause(self, seconds: float) -> None:
        """Hold back all requests for this long."""
        with self._lock:
            self._next = max(self._next, time.monotonic() + seconds)


@cache
def pacer(host: str) -> Pacer:
    return Pacer(_COPERNICUS_INTERVAL if host.endswith(COPERNICUS) else 0.0)


def redact(text: object) -> str:
    """Drop queries and passwords from the URLs in a message.

    >>> redact("Can't get https://me:password@example.org/a.tif?sig=secret today")
    "Can't get https://example.org/a.tif today"
    """
    return re.sub(r"\?\S+|(?<=://)[^/\s]*@", "", str(text))


def secrets_in(url: str) -> frozenset[str]:
    """Find the password and the query values of a URL, in each spelling that libraries use."""
    values = re.findall(r"://[^/:@]*:([^/@]*)@", url)
    values += [part.split("=", 1)[-1] for part in url.partition("?")[2].split("&")]
    spellings = (s for v in values for s in (v, unquote(v), quote(unquote(v), safe="")))
    return frozenset(text for text in spellings if len(text) >= _SHORTEST_SECRET)


def mask_secrets(text: str, secrets: frozenset[str]) -> str:
    """Replace each secret in the text with stars.

    >>> mask_secrets("The key s3cr3t is wrong", secrets_in("https://example.org/?key=s3cr3t"))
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
        if (safe := mask_secrets(message, _secrets)) != message:
            record.msg, record.args = safe, ()
        return record

    logging.setLogRecordFactory(make_masked_record)


@contextmanager
def suppress_logs() -> Iterator[None]:
    """Drop what the libraries log about our own calls, and nothing else."""
    for name in _LOGGERS_WITH_SECRETS.split():
        logging.getLogger(name).addFilter(_is_allowed)
    token = _suppressed.set(True)
    try:
        yield
    finally:
        _suppressed.reset(token)


def _is_allowed(_: logging.LogRecord) -> bool:
    return not _suppressed.get()
