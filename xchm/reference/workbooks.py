"""The rows of a workbook's sheets, in memory that follows the cells and not their extent.

Calamine is fast, but it holds the whole rectangle up to a sheet's last cell. One stray cell far
from the table then takes gigabytes, so the extent is measured first.
"""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any
from xml.etree import ElementTree
from zipfile import ZipFile, is_zipfile

from xchm.errors import LabelError

_MOST_EMPTY_CELLS = 2_000_000
_MOST_ODS_CELLS = 20_000_000
_PIECE = 2**22
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

type Rows = Iterable[Sequence[Any]]


def sheets(file: IO[bytes], name: str) -> Iterator[tuple[str, Rows]]:
    """Give each sheet's name and rows. The rows must be read before the next sheet is taken."""
    from python_calamine import CalamineWorkbook

    if is_zipfile(file):
        with ZipFile(file) as archive:
            if "content.xml" in archive.namelist():
                _check_ods(archive, name)
            elif any(_is_sparse(archive, member) for member in archive.namelist()):
                yield from _streamed(file)
                return
    file.seek(0)
    with CalamineWorkbook.from_filelike(file) as book:
        for title in book.sheet_names:
            sheet = book.get_sheet_by_name(title, load_merged_cells=False)
            yield title, sheet.to_python(skip_empty_area=False)


def _is_sparse(archive: ZipFile, member: str) -> bool:
    from openpyxl.utils import column_index_from_string

    if not re.fullmatch(r"xl/worksheets/[^/]*\.xml", member):
        return False
    rows, columns, piece = 0, 26, b""
    with archive.open(member) as sheet:
        while more := sheet.read(_PIECE):
            piece = piece[-100:] + more  # A tag may lie across two pieces.
            rows = max([rows, *map(int, re.findall(rb"row [^>]*?\br=.(\d+)", piece))])
            for letters in set(re.findall(rb" r=.([A-Z]{2,3})\d", piece)):
                columns = max(columns, column_index_from_string(letters.decode()))
    return rows * columns > max(_MOST_EMPTY_CELLS, archive.getinfo(member).file_size)


def _streamed(file: IO[bytes]) -> Iterator[tuple[str, Rows]]:
    import openpyxl
    from openpyxl.cell.cell import ERROR_CODES

    # It warns of styles and extensions that it does not keep.
    warnings.filterwarnings("ignore", module="openpyxl", category=UserWarning)
    for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
        sheet.reset_dimensions()  # Or every row would be padded to the widest.
        rows = sheet.iter_rows(values_only=True)
        yield sheet.title, (["" if c is None or c in ERROR_CODES else c for c in r] for r in rows)


def _check_ods(archive: ZipFile, name: str) -> None:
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
