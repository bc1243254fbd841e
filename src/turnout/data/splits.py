"""Recognises a data set's validation and test files by their names, such as val.txt beside train.txt."""

import re
from collections.abc import Iterable
from pathlib import Path

_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<test>test)|val|valid|validation|dev)(?![a-z])"
)
_DATA_SUFFIXES = {"", ".txt", ".text", ".raw", ".tokens", ".json", ".jsonl", ".ndjson", ".parquet", ".bin"}


def held_out_files(files: Iterable[Path], root: Path) -> tuple[list[Path], list[Path]]:
    """List the validation files and the test files under `root`.

    Each differs from a training file only in the word for its split and in numbers, which keeps a
    `validation.py` or a lone `test.txt` from being taken for one.
    """
    training, others = set(), []
    for file in files:
        name = file.relative_to(root).as_posix().lower()
        is_data = file.suffix.lower() in _DATA_SUFFIXES or _DATA_SUFFIXES.intersection(file.suffixes[-2:-1])
        if is_data and (matches := list(_SPLIT.finditer(name))):
            pattern = re.sub(r"[-_.]?(\d+(-of-\d+)?(-[0-9a-f]{16})?)", "", _SPLIT.sub("*", name))
            if matches[-1]["train"]:
                training.add(pattern)
            else:
                others.append((file, pattern, bool(matches[-1]["test"])))
    found = [(file, is_test) for file, pattern, is_test in others if pattern in training]
    return [file for file, is_test in found if not is_test], [file for file, is_test in found if is_test]
