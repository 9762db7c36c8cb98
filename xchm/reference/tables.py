"""CSV and Excel files as people save them, and the numbers that they type."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xchm.errors import LabelError

SHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
TEXTS = (".csv", ".tsv", ".txt")
LARGEST_FILE = 256 * 2**20
_TITLE_ROWS = 50
_MISSING = {"", "na", "n/a", "n.a.", "#n/a", "nan", "null", "none", "nd", "-", "–", "—", "--", "?"}
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_SPACING = re.compile("[\\s'\u2019°]")

Rows = Iterable[Sequence[Any]]


def read_tables(path: str, is_header: Callable[[Sequence[str]], bool]) -> dict[str, pd.DataFrame]:
    """By sheet, the cells under the first row that ``is_header`` accepts, indexed by row number."""
    from python_calamine import CalamineError

    try:
        if Path(path).stat().st_size > LARGEST_FILE:
            raise LabelError(
                f"{path} is over {LARGEST_FILE >> 20} MiB. Split it into a folder of smaller "
                "tables, or save it as a GeoPackage."
            )
        if path.lower().endswith(SHEETS):
            found = {name: _under_header(rows, is_header) for name, rows in _sheets(path)}
            return {name: table for name, table in found.items() if table is not None}
        tables = (_under_header(rows, is_header) for rows in _dialects(path))
        return next(({"": table} for table in tables if table is not None), {})
    except (OSError, csv.Error, CalamineError) as error:
        raise LabelError(f"Can't open {path} as a table ({error}). Check the file.") from None


def _sheets(path: str) -> Iterator[tuple[str, Rows]]:
    from python_calamine import CalamineWorkbook

    with CalamineWorkbook.from_path(path) as book:
        for name in book.sheet_names:
            sheet = book.get_sheet_by_name(name, load_merged_cells=False)
            yield name, sheet.to_python(skip_empty_area=False)


def _dialects(path: str) -> Iterator[Rows]:
    from charset_normalizer import from_path

    text = str(from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best())
    for delimiter in "\t;,| ":
        yield csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )


def _under_header(rows: Rows, is_header: Callable[[Sequence[str]], bool]) -> pd.DataFrame | None:
    rows = iter(rows)
    for number, row in enumerate(islice(rows, _TITLE_ROWS), 1):
        names = [str(cell).strip() for cell in row]
        if is_header(names):
            cells = _cells(list(rows), len(names))
            cells.index += number + 1
            spilled = (
                cells.iloc[:, len(names) :].map(lambda cell: not _is_missing(cell)).any(axis=1)
            )
            if spilled.any():
                raise LabelError(
                    f"Row {spilled.idxmax()} has more cells than the header. If its numbers have "
                    "decimal commas, save the table with semicolons."
                )
            table = cells.iloc[:, : len(names)].set_axis(names, axis=1)
            return table[table.iloc[:, 0].astype(str).str.strip() != (names[0] or None)]
    return None


def _cells(rows: list[Sequence[Any]], width: int) -> pd.DataFrame:
    width = max(width, max(map(len, rows), default=0))
    even = [row if len(row) == width else [*row, *[None] * (width - len(row))] for row in rows]
    return pd.DataFrame(even, columns=range(width), dtype=object)


def _is_missing(cell: Any) -> bool:
    return bool(pd.isna(cell)) or str(cell).strip().lower() in _MISSING


def has_numbers(column: pd.Series) -> bool:
    cells = [str(cell) for cell in column.dropna().head(1000) if not _is_missing(cell)]
    numeric = sum(bool(re.fullmatch(r"[+\u2212-]?[\d.,'\s]+(e[+-]?\d+)?", c, re.I)) for c in cells)
    return numeric > len(cells) / 2


def to_numbers(table: pd.DataFrame) -> list[np.ndarray]:
    """Each column as floats, with decimal points or commas, and NaN where it says none."""
    columns = [column for _, column in table.items()]
    texts = [_typed(column) for column in columns]
    proven = [_decimal_marks(text) for text in texts]
    numbers = []
    for column, text, own in zip(columns, texts, proven, strict=True):
        unproven = {".", ","} - (own or set().union(*proven) or {"."})
        # Here and below, a cheap test spares most cells the patterns.
        doubtful = [c[-4:-3] in unproven and _is_doubtful(c) for c in text.tolist()]
        _refuse(
            column[text.index[np.array(doubtful, bool)]],
            "which may have a decimal mark or a thousands separator. Save the numbers plain",
        )
        plain = [_plain(c) if "," in c or c.count(".") > 1 else c for c in text.tolist()]
        parsed = pd.to_numeric(pd.Series(plain, text.index, object), errors="coerce")
        _refuse(
            column[parsed.index[parsed.isna()]], "which is no number. Correct or empty the cell"
        )
        values = pd.to_numeric(column.mask(column.index.isin(text.index)), errors="coerce")
        numbers.append(values.astype(float).fillna(parsed).to_numpy(float, na_value=np.nan))
    return numbers


def _is_doubtful(cell: str) -> bool:
    return bool(_THOUSANDS_OR_DECIMALS.fullmatch(cell))


def _plain(cell: str) -> str:
    """The last mark is the decimal one, unless it occurs twice.

    >>> _plain("1.234,5"), _plain("1,234,567")
    ('1234.5', '1234567')
    """
    if grouped := re.fullmatch(r"[+-]?\d{1,3}([.,])\d{3}(?:\1\d{3})+", cell):
        return cell.replace(grouped[1], "")
    return re.sub(r"[.,](?=\d{3}[.,])", "", cell).replace(",", ".")


def _typed(column: pd.Series) -> pd.Series:
    """The cells that hold text, without spacing."""
    if pd.api.types.is_numeric_dtype(column):
        return pd.Series([], dtype=object)
    typed = [isinstance(c, str) and c.strip().lower() not in _MISSING for c in column.tolist()]
    text = column[np.array(typed, bool)].astype(object)
    if _SPACING.search(whole := "".join(text.tolist())) or "\u2212" in whole:
        return text.str.replace(_SPACING, "", regex=True).str.replace("\u2212", "-")
    return text


def _decimal_marks(text: pd.Series) -> set[str]:
    def proves(mark: str, cell: str) -> bool:
        return not _is_doubtful(cell) and bool(re.fullmatch(rf"[^{mark}]*[{mark}]\d+", cell))

    return {mark for mark in ".," if any(proves(mark, c) for c in text.tolist() if mark in c)}


def _refuse(cells: pd.Series, problem: str) -> None:
    if len(cells):
        raise LabelError(
            f"Row {cells.index[0]} has {cells.iloc[0]!r} under {cells.name!r}, {problem}."
        )
