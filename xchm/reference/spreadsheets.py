"""Read CSV and Excel files as people save them, and parse the numbers that they type.

Calamine reads workbooks fast, but it holds the whole rectangle up to a sheet's last cell. One stray
cell far from the table then takes gigabytes, so the extent is measured first.
"""

import csv
import io
import re
import warnings
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import IO, Any
from xml.etree import ElementTree
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np
import pandas as pd

from xchm.core.files import open_file, public_name, suffix_of
from xchm.core.remote import redact
from xchm.errors import LabelError

SHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
TEXTS = (".csv", ".tsv", ".txt")
_LARGEST_FILE = 256 * 2**20
_TITLE_ROWS = 50  # The header is looked for in this many rows.
_MISSING = {"", "na", "n/a", "n.a.", "#n/a", "nan", "null", "none", "nd", "-", "–", "—", "--", "?"}
_DOUBTFUL = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # Either thousands or three decimals.
_SPACING = re.compile("[\\s'\u2019°]")

_MOST_EMPTY_CELLS = 2_000_000
_MOST_ODS_CELLS = 20_000_000
_READ_BYTES = 2**22
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

type Rows = Iterable[Sequence[Any]]


def read_tables(path: str, is_header: Callable[[Sequence[str]], bool]) -> dict[str, pd.DataFrame]:
    """Read each sheet's cells under the first row that ``is_header`` accepts.

    The tables are keyed by the name of their sheet, and indexed by the row numbers in the file.
    """
    from python_calamine import CalamineError

    name = public_name(path)
    try:
        with open_file(path) as file:
            if file.seek(0, io.SEEK_END) > _LARGEST_FILE:
                raise LabelError(
                    f"{name} is over {_LARGEST_FILE >> 20} MiB. Split it into a folder of smaller "
                    "tables, or save it as a GeoPackage."
                )
            file.seek(0)
            if suffix_of(path) in SHEETS:
                found = {n: _under_header(rows, is_header, "") for n, rows in _sheets(file, name)}
                return {title: table for title, table in found.items() if table is not None}
            tables = (_under_header(rows, is_header, mark) for mark, rows in _dialects(file.read()))
            return next(({"": table} for table in tables if table is not None), {})
    except (OSError, csv.Error, CalamineError, BadZipFile, ParseError, zlib.error) as error:
        raise LabelError(
            f"Can't open {name} as a table ({redact(error)}). Check the file."
        ) from None


def _dialects(content: bytes) -> Iterator[tuple[str, Rows]]:
    """Decode a text file, and yield its rows as split by each possible delimiter."""
    from charset_normalizer import from_bytes

    text = str(from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best())
    for delimiter in "\t;,| ":
        lines = io.StringIO(text, newline=None)
        yield delimiter, csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _under_header(
    rows: Rows, is_header: Callable[[Sequence[str]], bool], delimiter: str
) -> pd.DataFrame | None:
    """Find the header, and return the named columns. ``delimiter`` is empty for a workbook."""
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
            cells.append(pick(row if len(row) >= width else [*row, *[None] * width]))
    table = pd.DataFrame(cells, index, [names[i] for i in named], dtype=object)
    table.attrs["delimiter"] = delimiter
    repeats_header = table.iloc[:, 0].astype(str).str.strip() == names[named[0]]
    return table[~repeats_header]


def _sheets(file: IO[bytes], name: str) -> Iterator[tuple[str, Rows]]:
    """Yield each sheet's name and rows. The rows must be read before the next sheet is taken."""
    from python_calamine import CalamineWorkbook

    if is_zipfile(file):
        with ZipFile(file) as archive:
            if "content.xml" in archive.namelist():
                _check_ods(archive, name)
            elif any(_is_sparse(archive, member) for member in archive.namelist()):
                yield from _streamed_sheets(file)
                return
    file.seek(0)
    with CalamineWorkbook.from_filelike(file) as book:
        for title in book.sheet_names:
            sheet = book.get_sheet_by_name(title, load_merged_cells=False)
            yield title, sheet.to_python(skip_empty_area=False)


def _is_sparse(archive: ZipFile, member: str) -> bool:
    """Say whether a member of an XLSX file is a sheet whose rectangle is huge and nearly empty."""
    from openpyxl.utils import column_index_from_string

    if not re.fullmatch(r"xl/worksheets/[^/]*\.xml", member):
        return False
    rows, columns, piece = 0, 26, b""
    with archive.open(member) as sheet:
        while more := sheet.read(_READ_BYTES):
            piece = piece[-100:] + more  # A tag may lie across two pieces.
            rows = max([rows, *map(int, re.findall(rb"row [^>]*?\br=.(\d+)", piece))])
            for letters in set(re.findall(rb" r=.([A-Z]{2,3})\d", piece)):
                columns = max(columns, column_index_from_string(letters.decode()))
    return rows * columns > max(_MOST_EMPTY_CELLS, archive.getinfo(member).file_size)


def _streamed_sheets(file: IO[bytes]) -> Iterator[tuple[str, Rows]]:
    """Yield the sheets through openpyxl, which is slow but holds only one row at a time."""
    import openpyxl
    from openpyxl.cell.cell import ERROR_CODES

    # It warns of styles and extensions that it does not keep.
    warnings.filterwarnings("ignore", module="openpyxl", category=UserWarning)
    for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
        sheet.reset_dimensions()  # Or every row would be padded to the widest.
        rows = sheet.iter_rows(values_only=True)
        yield sheet.title, (["" if c is None or c in ERROR_CODES else c for c in r] for r in rows)


def _check_ods(archive: ZipFile, name: str) -> None:
    """Refuse an ODS file with a cell so far from the table that reading would exhaust memory."""
    row = column = width = 0
    with archive.open("content.xml") as content:
        for _, element in ElementTree.iterparse(content):
            if element.tag in (f"{_ODS}table-cell", f"{_ODS}covered-table-cell"):
                column += int(element.get(f"{_ODS}number-columns-repeated", 1))
                if len(element) or any(key.endswith("value-type") for key in element.attrib):
                    width = max(width, column)
                    if (row + 1) * width > _MOST_ODS_CELLS:
                        raise LabelError(
                            f"{name} has a cell in row {row + 1:,} and column {column:,}, far "
                            "from the table. Delete that cell, or save the table as CSV or XLSX."
                        )
            elif element.tag == f"{_ODS}table-row":
                row, column = row + int(element.get(f"{_ODS}number-rows-repeated", 1)), 0
                element.clear()
            elif element.tag == f"{_ODS}table":
                row = width = 0


def to_numbers(table: pd.DataFrame, small: Collection[str] = ()) -> list[np.ndarray]:
    """Convert each column to floats, with NaN for missing cells. Decimal commas are accepted.

    The columns in ``small`` never reach a thousand, so 1.250 has a decimal point there.
    """
    columns = [column for _, column in table.items()]
    texts = [_text_cells(column) for column in columns]
    proven = [_decimal_marks(text) for text in texts]
    numbers = []
    for column, text, own in zip(columns, texts, proven, strict=True):
        marks = own or set().union(*proven)
        if not marks and (column.name in small or not _may_be_grouped(text, table)):
            marks = {"."}
        cells, unproven = text.tolist(), {".", ","} - marks
        # Here and below, a cheap test comes first, so that few cells need the slow patterns.
        doubtful = [c[-4:-3] in unproven and bool(_DOUBTFUL.fullmatch(c)) for c in cells]
        refuse_cells(
            column[text.index[np.array(doubtful, bool)]],
            "which may have a decimal mark or a thousands separator. Save the numbers plain",
        )
        plain = [_with_decimal_point(c) if "," in c or c.count(".") > 1 else c for c in cells]
        parsed = pd.to_numeric(pd.Series(plain, text.index, object), errors="coerce")
        unreadable = column[parsed.index[parsed.isna()]]
        refuse_cells(unreadable, "which is no number. Correct or empty the cell")
        values = pd.to_numeric(column.mask(column.index.isin(text.index)), errors="coerce")
        numbers.append(values.astype(float).fillna(parsed).to_numpy(float, na_value=np.nan))
    return numbers


def _text_cells(column: pd.Series) -> pd.Series:
    """Return the cells that hold text, without spaces and with a plain minus sign."""
    if pd.api.types.is_numeric_dtype(column):
        return pd.Series([], dtype=object)
    typed = [isinstance(c, str) and c.strip().lower() not in _MISSING for c in column.tolist()]
    text = column[np.array(typed, bool)].astype(object)
    if _SPACING.search(whole := "".join(text.tolist())) or "\u2212" in whole:
        return text.str.replace(_SPACING, "", regex=True).str.replace("\u2212", "-")
    return text


def _decimal_marks(text: pd.Series) -> set[str]:
    """Find the marks that some cell proves to be decimal marks, as 12,5 does and 1,250 does not."""

    def proves(mark: str, cell: str) -> bool:
        return not _DOUBTFUL.fullmatch(cell) and bool(re.fullmatch(rf"[^{mark}]*[{mark}]\d+", cell))

    return {mark for mark in ".," if any(proves(mark, c) for c in text.tolist() if mark in c)}


def _may_be_grouped(text: pd.Series, table: pd.DataFrame) -> bool:
    """Say whether points may separate thousands, in a column where no cell settles it.

    Files with semicolons come from countries that write thousands so. And a writer who gave three
    decimals to 1.250 would have given them to 980 too.
    """
    cells = text.tolist()
    bare = [cell for cell in cells if cell.isdigit() and cell != "0"]
    padded = any(cell.endswith("0") for cell in cells if "." in cell)
    in_hundreds = any(len(cell) == 3 for cell in bare)
    return table.attrs.get("delimiter") == ";" or in_hundreds or bool(bare and padded)


def _with_decimal_point(cell: str) -> str:
    """Rewrite a number for Python. The last mark is the decimal one, unless it occurs twice.

    >>> _with_decimal_point("1.234,5"), _with_decimal_point("1,234,567")
    ('1234.5', '1234567')
    """
    if grouped := re.fullmatch(r"[+-]?\d{1,3}([.,])\d{3}(?:\1\d{3})+", cell):
        return cell.replace(grouped[1], "")
    return re.sub(r"[.,](?=\d{3}[.,])", "", cell).replace(",", ".")


def is_missing(cell: Any) -> bool:
    return bool(pd.isna(cell)) or str(cell).strip().lower() in _MISSING


def refuse_cells(cells: pd.Series, problem: str) -> None:
    """Raise an error that names the first of these cells, if there is any."""
    if len(cells):
        raise LabelError(
            f"Row {cells.index[0]} has {cells.iloc[0]!r} under {cells.name!r}, {problem}."
        )
