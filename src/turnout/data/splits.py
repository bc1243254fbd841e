"""Recognises a data set's validation and test files by their names, such as val.txt beside train.txt."""

import re
from collections.abc import Iterable
from pathlib import Path

_WORDS = "(?P<train>train|training)|(?P<test>test)|val|valid|validation|dev|eval"
_SPLIT = re.compile(rf"(?<![a-z])(?:{_WORDS})(?![a-z])")
_NUMBERS = re.compile(r"[-_.]?\d+(-of-\d+)?(-[0-9a-f]{16})?")
_TEXT_SUFFIXES = {"", ".txt", ".text", ".raw", ".tokens", ".md", ".csv", ".tsv"}
_DATA_SUFFIXES = _TEXT_SUFFIXES | {".json", ".jsonl", ".ndjson", ".parquet", ".bin"}


def held_out_files(files: Iterable[Path], root: Path) -> tuple[list[Path], list[Path]]:
    """List the validation files and the test files under `root`.

    Such a file differs from a training file only in the word for its split and in numbers. Or that word is
    the whole name of a file or folder at the top, beside one for training. Source code never counts.
    """
    names = {file: file.relative_to(root).as_posix().lower() for file in files}
    with_code = {name.partition("/")[0] for name in names.values() if not _is_data(name)}
    named = [
        (file, name, found[-1]) for file, name in names.items() if (found := list(_SPLIT.finditer(name)))
    ]
    named = [entry for entry in named if _is_data(entry[1])]
    patterns = {_pattern(name) for _, name, word in named if word["train"]}
    tops = {name.partition("/")[0] for _, name, _ in named} - with_code
    has_training = any(word["train"] for top in tops for word in _SPLIT.finditer(top))
    validation, tests = list[Path](), list[Path]()
    for file, name, word in named:
        top = name.partition("/")[0]
        whole = (
            _SPLIT.fullmatch(_NUMBERS.sub("", top.partition(".")[0]))
            if has_training and top in tops
            else None
        )
        if (split := whole or (word if _pattern(name) in patterns else None)) and not split["train"]:
            (tests if split["test"] else validation).append(file)
    return validation, tests


def _is_data(name: str) -> bool:
    return Path(name).suffix in _DATA_SUFFIXES or Path(Path(name).stem).suffix in _DATA_SUFFIXES - {""}


def _pattern(name: str) -> str:
    return _NUMBERS.sub("", _SPLIT.sub("*", name))
