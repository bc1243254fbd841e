"""Reading a table of text cells: which columns are experts, and which are labels."""

import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from turnout.audit.logs.log import Block, Role, leave_out, mask_meaning, role_of

Row = tuple[int, list[str]]  # its line, and its cells

HEAD_ROWS = 50  # they decide the table's layout
_NUMBER_FORMS = str.maketrans({",": ".", "\N{MINUS SIGN}": "-"})
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average)\W*", re.IGNORECASE)


def _number(cell: str) -> float | None:
    text = cell.strip().translate(_NUMBER_FORMS)
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None


def numbers_in(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if _number(cell) is not None]


def table_block(header: list[str] | None, rows: Iterator[Row], unit: str) -> Block:
    head = list(islice(rows, HEAD_ROWS))
    names = header or [""] * len(head[0][1])
    titles = [repr(name) if name else str(column + 1) for column, name in enumerate(names)]
    roles, experts = _columns(names, titles, [cells for _, cells in head])
    labels: dict[Role, list[str]] = {role: [] for role in roles}
    numbers, lines = array("d"), array("q")
    for line, cells in chain(head, rows):
        if any(cells[len(names) :]):
            raise ValueError(
                f"{unit} {line} has {len(cells)} cells, where the table has {len(names)} columns. "
                "With decimal commas, separate the cells by semicolons"
            )
        cells += [""] * (len(names) - len(cells))
        for role, column in roles.items():
            labels[role].append(cells[column])
        try:
            values = [float(cells[column]) for column in experts]
        except ValueError:
            is_padding = "mask" in roles and mask_meaning(cells[roles["mask"]]) is False
            values = [
                np.nan if is_padding else _cell(cells[column], f"{unit} {line}, column {titles[column]}")
                for column in experts
            ]
        numbers.extend(values)
        lines.append(line)
    if _SUMMARY.fullmatch(cells[0]) and names[0].lower() not in ("token", "text", "word"):
        raise ValueError(f"{unit} {line} is a summary ({cells[0]}) and not a token: delete it")
    table = np.frombuffer(numbers).reshape(len(lines), -1)
    if header is None and table.shape[1] % 2 == 0 and not table[:, ::2].any() and table.max() > 1:
        raise ValueError("every other column is 0: with decimal commas, separate the cells by semicolons")
    _check_no_labels_among(table, [titles[column] for column in experts])
    columns = {role: np.array(cells, object) for role, cells in labels.items()}
    headings = [names[column] for column in experts]
    return Block("", table, lambda row: f"{unit} {lines[row]}", columns, headings)


def _cell(cell: str, place: str) -> float:
    if (number := _number(cell)) is None:
        fault = f"holds {cell[:40]!r}, which is not a number" if cell else "is empty"
        raise ValueError(f"{place} {fault}")
    return number


def _columns(names: list[str], titles: list[str], head: list[list[str]]) -> tuple[dict[Role, int], list[int]]:
    """Find the column of each label (layer, mask and so on), and the experts' columns."""
    roles: dict[Role, int] = {}
    numeric, left_out = [], []
    unlabelled = sum(1 for name in names if name and not role_of(name))
    for column, name in enumerate(names):
        cells = [row[column] for row in head if column < len(row) and row[column]]
        role = role_of(name)
        has_fractions = any(re.search(r"\d[.,]\d*[1-9]", cell) for cell in cells)
        if role == "ignored" and numbers_in(cells) == cells and has_fractions:
            role = None  # an expert may be called "text"
        if re.fullmatch(r"expert\W?_?(id|idx|index)?", name, re.IGNORECASE) and unlabelled == 2:
            raise ValueError("it has a row for each token and expert: pivot it, to give each expert a column")
        if role in roles:
            raise ValueError(
                f"columns {titles[roles[role]]} and {titles[column]} both give the {role}: keep one"
            )
        if role == "ignored" or (not name and (not cells or any(names))):
            left_out += [column] * bool(column and cells and not name)  # the first is an index
        elif role:
            roles[role] = column
        elif numbers_in(cells) or not cells:
            numeric.append(column)
        else:
            left_out.append(column)
    experts = _numbered(names, numeric, left_out) or numeric
    if len(experts) < 2:
        raise ValueError("it needs a column of numbers for each of two or more experts")
    leave_out([f"column {titles[column]}" for column in sorted({*left_out, *numeric} - {*experts})])
    return roles, experts


def _numbered(names: list[str], numeric: list[int], others: list[int]) -> list[int]:
    """If most names differ only in a number, as p0, p1 and p2 do, return those columns in that order."""
    stems = {column: re.sub(r"\d+", "#", names[column]) for column in (*numeric, *others)}
    for stem, count in Counter(stems[column] for column in numeric if "#" in stems[column]).most_common(1):
        if count < max(2, len(numeric) / 2):
            break
        if broken := [column for column in others if stems[column] == stem]:
            raise ValueError(f"column {names[broken[0]]!r} holds no numbers")
        numbers = {c: [*map(int, re.findall(r"\d+", names[c]))] for c in numeric if stems[c] == stem}
        if sum(len(set(values)) > 1 for values in zip(*numbers.values(), strict=True)) > 1:
            raise ValueError(
                f"columns such as {names[max(numbers)]!r} number more than the experts: "
                "give each layer its own rows, and add a layer column"
            )
        return sorted(numbers, key=lambda column: numbers[column])
    return []


def _check_no_labels_among(table: np.ndarray, titles: list[str]) -> None:
    """Refuse a column of token or layer numbers, which would pass for a very popular expert's logits."""
    rows = table[np.isfinite(table).all(1)][:10_000]
    is_whole = (rows == rows.round()).all(0)
    others = rows[:, ~is_whole]
    if not is_whole.any() or others.shape[1] < 2 or np.allclose(rows.sum(1), 1, atol=0.02):
        return
    if np.allclose(others.sum(1), 1, atol=0.02) or (len(rows) >= 16 and rows[:, is_whole].std(0).any()):
        raise ValueError(
            f"column {titles[is_whole.argmax()]} holds whole numbers, unlike the experts' columns: "
            "head it layer, group, mask or token, or delete it"
        )
