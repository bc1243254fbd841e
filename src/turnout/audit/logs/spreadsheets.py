"""Finding the table in a CSV file as spreadsheets save it: its delimiter, titles and header."""

import csv
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice, pairwise, zip_longest
from pathlib import Path

from turnout.audit.logs.columns import numbers_in
from turnout.audit.logs.log import MISSING, Block, Options, mask_meaning, role_of
from turnout.audit.logs.tables import HEAD_ROWS, Row, table_block
from turnout.audit.logs.values import values_named

_DELIMITERS = "\t;, "  # the space, as NumPy writes it, comes last, because titles have spaces too


def read_csv(path: Path, options: Options) -> list[Block]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        if "\0" in file.read(1 << 16):
            raise ValueError("it holds NUL bytes: save it as CSV in UTF-8")
        file.seek(0)
        delimiter = _delimiter(file)
        file.seek(0)
        rows = _filled_rows(file, delimiter)
        first_rows = list(islice(rows, HEAD_ROWS))
        header, start = _header(first_rows)
        return [table_block(header, chain(first_rows[start:], rows), "line", options)]


def _delimiter(file: Iterator[str]) -> str:
    """Find what separates the numbers in the first lines that have several. Padding may have none."""
    top = list(islice(filter(str.strip, file), HEAD_ROWS))
    with_numbers = (line for line in chain(top, file) if any(_count_rows([line], one) for one in _DELIMITERS))
    head = list(islice(with_numbers, HEAD_ROWS))
    delimiter = max(_DELIMITERS[:-1], key=lambda delimiter: _count_rows(head, delimiter))
    if _count_rows(head, delimiter):
        return delimiter
    return " " if 2 * len(head) >= len(top) else max(_DELIMITERS[:-1], key="".join(top).count)


def _filled_rows(file: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Split lines into cells. A quote is a token like any other unless it opens a quoted cell."""
    split = partial(csv.reader, delimiter=delimiter, skipinitialspace=True, strict=True)
    # Files that were joined keep their byte-order marks.
    texts = (line.removeprefix("\ufeff") for line in file)
    lines, width, is_heading = pairwise(chain(texts, [""])), 0, True
    for number, (line, following) in (numbered := enumerate(lines, start=1)):
        if is_heading := is_heading and (line.startswith("#") or not line.strip()):
            line = line.removeprefix("# ")  # as NumPy writes a header
        try:
            cells = next(split([line]), [])
        except csv.Error:
            # A cell that goes on in the next line leaves one of the two short of a row.
            fewest = min(line.count(delimiter), (following or line).count(delimiter))
            if fewest >= max(width - 1, 1) and (following or delimiter == "\t"):
                cells = line.split(delimiter)
            else:
                cells = _long_row(
                    split(chain([line], (text for _, (text, _) in numbered))), delimiter, number
                )
        if any(cells := [cell.strip() for cell in cells]):
            width = len(cells)
            yield number, cells


def _long_row(reader: Iterator[list[str]], delimiter: str, number: int) -> list[str]:
    """Read a row with a line break inside quotes, unless those quotes would swallow other rows."""
    try:
        cells = next(reader)
    except csv.Error as error:
        raise ValueError(f"line {number} is not CSV, as its quote opens no cell: {error}") from error
    if any(_count_rows(cell.splitlines(), delimiter) for cell in cells if "\n" in cell or "\r" in cell):
        raise ValueError(f'line {number} opens a quote that takes in other rows: write a quote token as """"')
    return cells


def _count_rows(lines: list[str], delimiter: str) -> int:
    """Count the lines that `delimiter` splits into two numbers or more."""
    rows = (line.replace('"', "").split(delimiter) for line in lines)
    return sum(len(numbers_in(cells)) > 1 for cells in rows)


def _header(rows: list[Row]) -> tuple[list[str] | None, int]:
    """The names of the columns, and the first row of data. Rows above the header are titles."""
    header = None
    for index, (line, cells) in enumerate(rows):
        numbers, filled = numbers_in(cells), sum(map(bool, cells))
        if _lacks_values(cells, header or []):
            return header, index
        if _numbers_experts(rows[index:]) and _may_name_columns(cells, header):
            later = numbers_in([cell for _, row in rows[index + 1 :] for cell in row])
            is_certain = len(numbers) > 2 and not all(cell.lstrip("-").isdigit() for cell in later)
            if len(numbers) == filled and cells[0] and not is_certain:
                warnings.warn(f"line {line} is read as a header that numbers the experts", stacklevel=1)
            header = cells
        elif numbers and not _is_title(rows[index:], header):
            return header, index
        elif not numbers and header and filled > 1 and len(set(cells) - {""}) == 1:
            warnings.warn(f"line {line} is left out, as a row of units", stacklevel=1)
        elif not numbers and (filled > 1 or values_named(cells) == "expert-ids"):
            header = cells
    if not rows:
        raise ValueError("it is empty")
    raise ValueError(f"its first {HEAD_ROWS} rows have none with a number for each of two or more experts")


def _lacks_values(cells: list[str], header: list[str]) -> bool:
    """Whether a row is data although it may have no number: padding, or a token whose values are missing."""
    roles = list(map(role_of, header)) if len(header) >= len(cells) else []
    labelled = list(zip_longest(roles, cells, fillvalue=""))
    is_padding = any(role == "mask" and mask_meaning(cell) is False for role, cell in labelled)
    return is_padding or all(cell.lower() in MISSING for role, cell in labelled if not role)


def _numbers_experts(rows: list[Row]) -> bool:
    """Whether the first row counts 0, 1, ..., or has ascending whole numbers above rows of fractions."""
    numbers = numbers_in(rows[0][1])
    later = [numbers_in(cells) for _, cells in rows if cells != rows[0][1]]
    if len(numbers) > 1 and any(numbers == [str(first + n) for n in range(len(numbers))] for first in (0, 1)):
        return True
    is_ascending = all(map(str.isdecimal, numbers)) and all(int(a) < int(b) for a, b in pairwise(numbers))
    return len(numbers) > 2 and is_ascending and len(later) > 2 and not any(map(str.isdigit, chain(*later)))


def _may_name_columns(cells: list[str], header: list[str] | None) -> bool:
    """Whether a row that counts 0, 1, ... may be the header. Under a header of its width, it is data."""
    return header is None or sum(map(bool, header)) < sum(map(bool, cells)) - 1


def _is_title(rows: list[Row], header: list[str] | None) -> bool:
    """Whether the first row is a title: words beside whole numbers, as in "Layer;3", above a header."""
    first = rows[0][1]
    if header and len(numbers_in(first)) > 1 and sum(map(bool, header)) == sum(map(bool, first)):
        return False
    for _, cells in rows:
        numbers, filled = numbers_in(cells), sum(map(bool, cells))
        if not numbers and filled > 1:
            return cells != header and not any(cell.lower() in MISSING for cell in cells if cell)
        if not all(map(str.isdigit, numbers)) or len(numbers) == filled:
            break
    numbers, is_one_column = numbers_in(first), len(numbers_in(rows[-1][1])) == 1
    return header is None and len(numbers) == 1 and numbers[0].isdigit() and not is_one_column
