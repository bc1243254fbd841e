"""Markdown tables, printed as they grow and written into the docs."""

from collections.abc import Sequence
from pathlib import Path

PAGE = Path("docs/performance.md")


class Table:
    def __init__(self, header: Sequence[str]) -> None:
        self._lines: list[str] = []
        self.add(header)
        self.add(["---"] * len(header))

    def add(self, cells: Sequence[str]) -> None:
        self._lines.append(f"| {' | '.join(cells)} |")
        print(self._lines[-1], flush=True)

    def __str__(self) -> str:
        return "\n".join(self._lines)


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def replace_section(name: str, text: str, page: Path = PAGE) -> None:
    """Replace what stands between the two `<!-- name -->` lines of the page."""
    marker = f"<!-- {name} -->"
    before, _, after = page.read_text(encoding="utf-8").split(marker)
    page.write_text(f"{before}{marker}\n{text}\n{marker}{after}", encoding="utf-8")
