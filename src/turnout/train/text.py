"""Users' text as named domains of documents, read a piece at a time."""

import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from turnout._validation import reading

_PIECE_CHARACTERS = 1 << 20
_LONGEST_JSON_LINE = 1 << 28
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_BUILTIN_CODE_CHARACTERS = 800_000  # about as long as the prose

Document = Iterable[str]  # its consecutive pieces


@dataclass(frozen=True)
class Domain:
    name: str
    documents: Callable[[], Iterator[Document]]


def find_domains(paths: Sequence[Path], *, skip: Path | None = None) -> list[Domain]:
    """One domain for each file or folder, or the built-in ones for none. Folders leave out `skip`."""
    if not paths:
        return [Domain("python-docs", _python_prose), Domain("python-code", _python_source)]
    resolved = [path.resolve() for path in paths]
    if len(set(resolved)) < len(paths):
        raise ValueError(f"{next(path for path in resolved if resolved.count(path) > 1)} is given twice")
    names = [path.name for path in resolved]
    if len(set(names)) < len(names):
        names = list(map(str, paths))
    # File names need not be valid Unicode, but what is saved and shown must be.
    names = [name.encode(errors="replace").decode() for name in names]
    return [
        Domain(name, partial(_documents, _files(path, skip))) for name, path in zip(names, paths, strict=True)
    ]


def _files(path: Path, skip: Path | None) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    return [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file()
        and not any(part.startswith(".") or part == "__pycache__" for part in file.relative_to(path).parts)
        and not (
            skip and skip.resolve() in file.resolve().parents and skip.resolve() not in path.resolve().parents
        )
    ]


def _documents(files: Sequence[Path]) -> Iterator[Document]:
    for file in files:
        if file.suffix.lower() in _JSON_LINES_SUFFIXES:
            yield from _json_documents(file)
        else:
            yield _pieces(file)


def _pieces(path: Path) -> Iterator[str]:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        # Pieces end with a line where they can, so that a tokenizer seldom sees half a word.
        while piece := file.read(_PIECE_CHARACTERS) + file.readline(_PIECE_CHARACTERS):
            if "\0" in piece:
                raise ValueError(f"{path} is not UTF-8 text: it holds NUL bytes")
            yield piece


class _JsonLine(BaseModel):
    text: str


def _json_documents(path: Path) -> Iterator[Document]:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_JSON_LINE), ""), start=1):
            if len(line) == _LONGEST_JSON_LINE:
                raise ValueError(
                    f"{path}, line {number} is past the limit of {_LONGEST_JSON_LINE:,} characters"
                )
            if line.isspace():
                continue
            with reading(f'{path}, line {number} is not like {{"text": "..."}}'):
                text = _JsonLine.model_validate_json(line).text
            yield (
                text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS)
            )


def _python_prose() -> Iterator[Document]:
    from pydoc_data.topics import topics

    return ([text] for text in topics.values())


def _python_source() -> Iterator[Document]:
    room = _BUILTIN_CODE_CHARACTERS
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = path.read_text(encoding="utf-8")
        yield [source]
        if (room := room - len(source)) <= 0:
            return
