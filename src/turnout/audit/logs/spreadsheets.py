"""Finding the table in a CSV file as spreadsheets save it: its delimiter, titles and header."""

import csv
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from turnout.audit.logs.log import Block
from turnout.audit.logs.tables import HEAD_ROWS, Row, numbers_in, table_block


def read_csv(path: Path) -> Block:
    with path.open(encoding="utf-8-sig", newline="") as file:
        head = list(islice(filter(str.strip, file), HEAD_ROWS))
        if any("\0" in line for line in head):
            raise ValueError("it holds NUL bytes: save it as CSV in UTF-8")
        file.seek(0)
        delimiter = max("\t;,", key=lambda delimiter: _count_rows(head, delimiter))
        if not _count_rows(head, delimiter) and _count_rows(head, " "):
            delimiter = " "  # as NumPy writes it. It comes last, because titles have spaces too.
        rows = _filled_rows(file, delimiter)
        first_rows = list(islice(rows, HEAD_ROWS))
        header, start = _header(first_rows)
        return table_block(header, chain(first_rows[start:], rows), "line")


def _filled_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    lines = (line.removeprefix("# ") for line in lines)  # as NumPy writes a header
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not CSV: {error}") from error


def _count_rows(lines: list[str], delimiter: str) -> int:
    """Count the lines that `delimiter` splits into two numbers or more."""
    rows = (line.replace('"', "").split(delimiter) for line in lines)
    return sum(len(numbers_in(cells)) > 1 for cells in rows)


def _header(rows: list[Row]) -> tuple[list[str] | None, int]:
    """The names of the columns, and the first row of data. Rows above the header are titles."""
    header = None
    for index, (line, cells) in enumerate(rows):
        numbers, filled = numbers_in(cells), sum(map(bool, cells))
        numbers_experts = len(numbers) > 1 and any(
            numbers == [str(first + n) for n in range(len(numbers))] for first in (0, 1)
        )
        if numbers_experts and _may_name_columns(cells, header):
            if len(numbers) == filled == 2:
                warnings.warn(f"line {line} is read as a header that numbers the experts", stacklevel=1)
            header = cells
        elif numbers and not _is_title(rows[index:], header):
            return header, index
        elif not numbers and filled > 1 and not (header and len(set(cells) - {""}) == 1):  # nor units
            header = cells
    if not rows:
        raise ValueError("it is empty")
    raise ValueError(f"its first {HEAD_ROWS} rows have none with a number for each of two or more experts")


def _may_name_columns(cells: list[str], header: list[str] | None) -> bool:
    """Whether a row that counts 0, 1, ... may be the header. Under a header of its width, it is data."""
    return header is None or sum(map(bool, header)) < sum(map(bool, cells)) - 1


def _is_title(rows: list[Row], header: list[str] | None) -> bool:
    """Whether the first row is a title: words beside whole numbers, as in "Layer;3", above a header."""
    for _, cells in rows:
        numbers, filled = numbers_in(cells), sum(map(bool, cells))
        if not numbers and filled > 1:
            return True
        if not all(map(str.isdigit, numbers)) or len(numbers) == filled:
            break
    numbers = numbers_in(rows[0][1])
    return header is None and len(numbers) == 1 and numbers[0].isdigit()
