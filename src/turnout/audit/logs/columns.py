"""Telling a table's columns apart by their names and first cells: labels, values to read, and the rest."""

import re
from collections import Counter
from collections.abc import Sequence

from turnout.audit.logs.log import MISSING, Options, Role, Values, leave_out, numbers_a_layer, role_of, words
from turnout.audit.logs.values import values_named

_NUMBER_FORMS = str.maketrans({",": ".", "\N{MINUS SIGN}": "-"})
_ONE_EXPERT = r"expert_?(id|idx|index)?"


def number_in(cell: str) -> float | None:
    text = cell.strip().translate(_NUMBER_FORMS)
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None


def numbers_in(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if number_in(cell) is not None]


def find_columns(
    names: list[str], titles: list[str], head: list[list[str]], options: Options
) -> tuple[dict[Role, int], list[int], Values | None]:
    """Find the column of each label (layer, mask and so on), the columns to read, and if clear their kind."""
    roles: dict[Role, int] = {}
    numeric, whole, left_out = [], [], []
    one_expert = [column for column, name in enumerate(names) if re.fullmatch(_ONE_EXPERT, words(name))]
    for column, name in enumerate(names):
        cells = [row[column] for row in head if column < len(row) and row[column].lower() not in MISSING]
        role = None if one_expert and words(name) == "tokens" else role_of(name)
        has_fractions = any(re.search(r"\d[.,]\d*[1-9]", cell) for cell in cells)
        if role == "ignored" and numbers_in(cells) == cells and has_fractions and "time" not in name.lower():
            role = None  # an expert may be called "text"
        if role in roles:
            raise ValueError(
                f"columns {titles[roles[role]]} and {titles[column]} both give the {role}: keep one"
            )
        if role == "ignored" or (
            not name and (any(names) or not any(any(row[column : column + 1]) for row in head))
        ):
            left_out += [column] * bool(column and cells and not name)  # the first is an index
        elif role:
            roles[role] = column
        elif numbers_in(cells) or not cells:
            numeric.append(column)
            whole += [column] * (not has_fractions)
        else:
            left_out.append(column)
    counts = [c for c in numeric if values_named([names[c]]) == "counts" or words(names[c]) == "tokens"]
    kind: Values | None = None
    if len(one_expert) == len(counts) == 1:
        roles["expert"], columns, kind = one_expert[0], one_expert + counts, "counts"
    elif one_expert and len(numeric) == 2 and options.values != "expert-ids":
        raise ValueError(
            "it has a row for each token and expert: pivot it, to give each expert a column. "
            "If a row is a token's only choice, pass --values expert-ids"
        )
    elif one_expert and len(numeric) <= 2:
        columns, kind = one_expert, "expert-ids"
    elif len(ids := _numbered(names, whole, []) or whole) == options.top_k and (
        len(numeric) - len(whole) == options.top_k > 1 or options.values == "expert-ids"
    ):
        columns, kind = ids, "expert-ids"  # beside their gates
    else:
        candidates = counts if 1 < len(counts) >= len(numeric) / 2 else numeric  # not mean probabilities
        columns = _numbered(names, candidates, left_out) or candidates
    if not columns or (len(columns) == 1 and options.top_k > 1 and not kind):
        raise ValueError("it needs a column of numbers for each of two or more experts")
    leave_out([f"column {titles[column]}" for column in sorted({*left_out, *numeric} - {*columns})])
    return roles, columns, kind


def _numbered(names: list[str], numeric: list[int], others: list[int]) -> list[int]:
    """If most names differ only in a number, as p0, p1 and p2 do, return those columns in that order."""
    stems = {column: re.sub(r"\d+", "#", names[column]) for column in (*numeric, *others)}
    for stem, count in Counter(stems[column] for column in numeric if "#" in stems[column]).most_common(1):
        if count < max(2, len(numeric) / 2):
            break
        if broken := [column for column in others if stems[column] == stem]:
            raise ValueError(f"column {names[broken[0]]!r} holds no numbers")
        numbers = {c: [*map(int, re.findall(r"\d+", names[c]))] for c in numeric if stems[c] == stem}
        varying = sum(len(set(values)) > 1 for values in zip(*numbers.values(), strict=True))
        if varying > 1 or (stem.count("#") == 1 and numbers_a_layer(names[max(numbers)])):
            raise ValueError(
                f"columns such as {names[max(numbers)]!r} number more than the experts: "
                "give each layer its own rows, and add a layer column"
            )
        return sorted(numbers, key=lambda column: numbers[column])
    return []
