"""Users' text as named domains of documents, read a piece at a time."""

import os
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from turnout._folder import Folder
from turnout._validation import reading

_PIECE_LENGTH = 1 << 20  # characters
_LONGEST_JSON_LINE = 1 << 28
_BUILTIN_CODE_CHARACTERS = 400_000  # about as long as the prose

Document = Iterable[str]  # its consecutive pieces


@dataclass(frozen=True)
class Domain:
    name: str
    documents: Callable[[], Iterator[Document]]


def find_domains(paths: Sequence[Path]) -> list[Domain]:
    """Make one domain of each file or folder. With no paths, return the built-in domains."""
    if not paths:
        return [Domain("python-docs", _python_prose), Domain("python-code", _python_source)]
    resolved = Counter(path.resolve() for path in paths)
    if len(resolved) < len(paths):
        raise ValueError(f"{resolved.most_common(1)[0][0]} is given twice")
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
    named = zip(_names(paths), paths, strict=True)
    return [Domain(name, partial(_documents, list(_files(path, set())))) for name, path in named]


def absolute(path: Path) -> Path:
    """Make a path absolute. Unlike `resolve`, this keeps the name of a symbolic link."""
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name


def _names(paths: Sequence[Path]) -> list[str]:
    """Name the domains, independently of the working folder, so that a resumed run has the same names."""
    paths = list(map(absolute, paths))
    names = [path.name for path in paths]
    if len(set(names)) < len(names):
        common = os.path.commonpath([path.parent for path in paths])
        names = [path.relative_to(common).as_posix() for path in paths]
    # File names need not be valid Unicode, but what is saved and shown must be.
    return [name.encode(errors="replace").decode() for name in names]


def _files(path: Path, visited: set[Path]) -> Iterator[Path]:
    """List the files under a path, but not Turnout's outputs. Follow links, and visit each folder once."""
    if not path.is_dir():
        yield path
        return
    if path.resolve() in visited:
        return
    visited.add(path.resolve())
    left_out = {path / "__pycache__", *Folder(path).written()}
    for child in sorted(path.iterdir()):
        if child.name.startswith(".") or child in left_out or Folder(child).holds_model():
            continue
        # A pipe would block. A broken link is kept, so that reading it says what is missing.
        if child.is_file() or child.is_dir() or not child.exists():
            yield from _files(child, visited)


def _documents(files: Sequence[Path]) -> Iterator[Document]:
    for file in files:
        if file.suffix.lower() in (".jsonl", ".ndjson"):
            yield from _json_documents(file)
        else:
            yield _pieces(file)


def _pieces(path: Path) -> Iterator[str]:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        # Pieces end with a line where they can, so that a tokenizer seldom sees half a word.
        while piece := file.read(_PIECE_LENGTH) + file.readline(_PIECE_LENGTH):
            if "\0" in piece:
                raise ValueError(f"{path} is not UTF-8 text: it holds NUL bytes")
            yield piece


class _JsonLine(BaseModel):
    text: str


def _json_documents(path: Path) -> Iterator[Document]:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_JSON_LINE), ""), start=1):
            if len(line) == _LONGEST_JSON_LINE:
                raise ValueError(f"{path}, line {number} is past the limit of {len(line):,} characters")
            if line.isspace():
                continue
            with reading(f'{path}, line {number} is not like {{"text": "..."}}'):
                text = _JsonLine.model_validate_json(line).text
            yield (text[start : start + _PIECE_LENGTH] for start in range(0, len(text), _PIECE_LENGTH))


def _python_prose() -> Iterator[Document]:
    from pydoc_data.topics import topics

    seen: set[str] = set()  # topics repeat each other, which would put validation text into training
    for text in topics.values():
        fresh = [paragraph for paragraph in text.split("\n\n") if paragraph not in seen]
        seen.update(fresh)
        if fresh:
            yield ["\n\n".join(fresh)]


def _python_source() -> Iterator[Document]:
    room = _BUILTIN_CODE_CHARACTERS
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = path.read_text(encoding="utf-8")
        yield [source]
        if (room := room - len(source)) <= 0:
            return
