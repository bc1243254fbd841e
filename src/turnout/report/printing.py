"""The console and tables that every command prints with. They never treat users' text as markup."""

import sys
import unicodedata
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

_TEXT_DIRECTION_CONTROLS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def printable(text: str, keep: str = "") -> str:
    """Escape the control characters that a terminal would obey, except those in `keep`."""

    def is_control(character: str) -> bool:
        return (
            unicodedata.category(character) in ("Cc", "Cs")
            or unicodedata.bidirectional(character) in _TEXT_DIRECTION_CONTROLS
        )

    return "".join(ascii(c)[1:-1] if is_control(c) and c not in keep else c for c in text)


def say(level: str, message: object) -> None:
    """Print an error or a warning as one line on standard error."""
    print(f"{level}: {printable(' '.join(str(message).splitlines()))}", file=sys.stderr)


def plain_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=stderr)


def table(label: str, *others: str | Column) -> Table:
    columns = (
        Column(other, justify="right", no_wrap=True) if isinstance(other, str) else other for other in others
    )
    return Table(
        Column(label, overflow="fold"),
        *columns,
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )


def table_of(rows: Sequence[Sequence[str]]) -> Table:
    """Make a table whose first row is its header. Cells wrap, and are escaped."""
    (label, *others), *body = ([printable(cell) for cell in row] for row in rows)
    grid = table(label, *(Column(name, justify="right", overflow="fold") for name in others))
    for row in body:
        grid.add_row(*row)
    return grid
