"""CSV and Excel files as people save them, and the numbers that they type."""

import csv
import io
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from xchm.errors import LabelError
from xchm.files import open_file, public_name, suffix_of
from xchm.logs import redact
from xchm.reference.workbooks import Rows, sheets

SHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
TEXTS = (".csv", ".tsv", ".txt")
LARGEST_FILE = 256 * 2**20
_TITLE_ROWS = 50
_MISSING = {"", "na", "n/a", "n.a.", "#n/a", "nan", "null", "none", "nd", "-", "–", "—", "--", "?"}
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_SPACING = re.compile("[\\s'\u2019°]")


def read_tables(path: str, is_header: Callable[[Sequence[str]], bool]) -> dict[str, pd.DataFrame]:
    """By sheet, the cells under the first row that ``is_header`` accepts, indexed by row number."""
    from python_calamine import CalamineError

    name = public_name(path)
    try:
        with open_file(path) as file:
            if file.seek(0, io.SEEK_END) > LARGEST_FILE:
                raise LabelError(
                    f"{name} is over {LARGEST_FILE >> 20} MiB. Split it into a folder of smaller "
                    "tables, or save it as a GeoPackage."
                )
            file.seek(0)
            if suffix_of(path) in SHEETS:
                found = {n: _under_header(rows, is_header, "") for n, rows in sheets(file, name)}
                return {title: table for title, table in found.items() if table is not None}
            tables = (_under_header(rows, is_header, mark) for mark, rows in _dialects(file.read()))
            return next(({"": table} for table in tables if table is not None), {})
    except (OSError, csv.Error, CalamineError, BadZipFile, ParseError, zlib.error) as error:
        raise LabelError(
            f"Can't open {name} as a table ({redact(error)}). Check the file."
        ) from None


def _dialects(content: bytes) -> Iterator[tuple[str, Rows]]:
    from charset_normalizer import from_bytes

    text = str(from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best())
    for delimiter in "\t;,| ":
        lines = io.StringIO(text, newline=None)
        yield delimiter, csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _under_header(
    rows: Rows, is_header: Callable[[Sequence[str]], bool], delimiter: str
) -> pd.DataFrame | None:
    """Keep only the columns that have a name. ``delimiter`` is empty for a workbook."""
    numbered = enumerate(rows, 1)
    headers = ([str(cell).strip() for cell in row] for _, row in islice(numbered, _TITLE_ROWS))
    if (names := next(filter(is_header, headers), None)) is None:
        return None
    width, named = len(names), [i for i, name in enumerate(names) if name]
    pick, index, cells = itemgetter(*named), [], []
    for number, row in numbered:
        if len(row) > width and delimiter and not all(map(is_missing, row[width:])):
            raise LabelError(
                f"Row {number} has more cells than the header. If its numbers have decimal "
                "commas, save the table with semicolons."
            )
        if row:
            index.append(number)
            cells.append(pick(row) if len(row) >= width else [_at(row, i) for i in named])
    cells = cells if len(named) > 1 else [c if isinstance(c, list) else [c] for c in cells]
    table = pd.DataFrame(cells, index, [names[i] for i in named], dtype=object)
    table.attrs["delimiter"] = delimiter
    return table[table.iloc[:, 0].astype(str).str.strip() != names[named[0]]]


def _at(row: Sequence[Any], index: int) -> Any:
    return row[index] if index < len(row) else None


def is_missing(cell: Any) -> bool:
    return bool(pd.isna(cell)) or str(cell).strip().lower() in _MISSING


def to_numbers(table: pd.DataFrame, small: Collection[str] = ()) -> list[np.ndarray]:
    """Each column as floats, with decimal points or commas, and NaN where it says none.

    The columns in ``small`` never reach a thousand, so 1.250 has a decimal point there.
    """
    columns = [column for _, column in table.items()]
    texts = [_typed(column) for column in columns]
    proven = [_decimal_marks(text) for text in texts]
    numbers = []
    for column, text, own in zip(columns, texts, proven, strict=True):
        marks = own or set().union(*proven)
        if not marks and (column.name in small or not _may_be_grouped(text, table)):
            marks = {"."}
        unproven = {".", ","} - marks
        # Here and below, a cheap test spares most cells the patterns.
        doubtful = [c[-4:-3] in unproven and _is_doubtful(c) for c in text.tolist()]
        refuse_cells(
            column[text.index[np.array(doubtful, bool)]],
            "which may have a decimal mark or a thousands separator. Save the numbers plain",
        )
        plain = [_plain(c) if "," in c or c.count(".") > 1 else c for c in text.tolist()]
        parsed = pd.to_numeric(pd.Series(plain, text.index, object), errors="coerce")
        refuse_cells(
            column[parsed.index[parsed.isna()]], "which is no number. Correct or empty the cell"
        )
        values = pd.to_numeric(column.mask(column.index.isin(text.index)), errors="coerce")
        numbers.append(values.astype(float).fillna(parsed).to_numpy(float, na_value=np.nan))
    return numbers


def _may_be_grouped(text: pd.Series, table: pd.DataFrame) -> bool:
    """Say whether points may separate thousands, in a column where no cell settles it.

    Semicolons come from countries that write so. And three decimals would be given to 980 too.
    """
    cells = text.tolist()
    bare = [cell for cell in cells if cell.isdigit() and cell != "0"]
    padded = any(cell.endswith("0") for cell in cells if "." in cell)
    in_hundreds = any(len(cell) == 3 for cell in bare)
    return table.attrs.get("delimiter") == ";" or in_hundreds or bool(bare and padded)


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


def refuse_cells(cells: pd.Series, problem: str) -> None:
    if len(cells):
        raise LabelError(
            f"Row {cells.index[0]} has {cells.iloc[0]!r} under {cells.name!r}, {problem}."
        )
