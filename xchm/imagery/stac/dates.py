"""The period that the user asks for."""

import re
from typing import Any, NamedTuple

import pandas as pd

from xchm.errors import XchmError


class Dates(NamedTuple):
    """Both ends count, in UTC. None is an open end."""

    first: pd.Timestamp | None
    last: pd.Timestamp | None

    def holds(self, time: Any) -> bool:
        return (self.first or time) <= time <= (self.last or time)

    def __str__(self) -> str:
        return "/".join(f"{end.isoformat()}Z" if end else ".." for end in self)


def read_dates(datetime: Any) -> Dates:
    """A year, a month or a day stands for all of it.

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
