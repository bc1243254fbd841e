"""Users' files and folders as named domains of documents, read a piece at a time."""

import os
import sysconfig
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from turnout._files import as_utf8
from turnout._folder import Folder
from turnout.data.examples import Chat, example_in, is_example
from turnout.data.files import PIECE_LENGTH, ROW_SUFFIXES, pieces, rows, suffix_of

_BUILTIN_CODE_CHARACTERS = 400_000  # about as long as the prose

Document = Iterable[str] | Chat  # a text comes as its consecutive pieces


@dataclass(frozen=True)
class Domain:
    name: str
    documents: Callable[[], Iterator[Document]]
    files: Sequence[Path] = ()
    reading: tuple[object, ...] = ()  # the options that decide which documents those files give


def find_domains(
    paths: Sequence[Path],
    field: str | None = None,
    *,
    json_as_text: bool = False,
    prefers_chats: bool = False,
    without: Sequence[Path] = (),
) -> list[Domain]:
    """Make one domain of each file or folder. With no paths, return the built-in domains.

    Args:
        field: where a row has its text or chat. Files without this field are read by the usual ones.
        json_as_text: read a .json file as plain text, as the runs of checkpoint format 1 did.
        prefers_chats: of a row that has both a "text" and a chat, read the chat.
        without: files and folders to leave out, wherever they lie under `paths`.
    """
    if not paths:
        return [Domain("python-docs", _python_prose), Domain("python-code", _python_source)]
    resolved = Counter(path.resolve() for path in paths)
    if len(resolved) < len(paths):
        raise ValueError(f"{resolved.most_common(1)[0][0]} is given twice")
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        if _is_output(path) or path in Folder(path.parent).written():
            raise ValueError(f"{path} is Turnout's own output, and not text to read: leave it out")
    left_out = {file.resolve() for path in without for file in _files(path, set())}
    domains, reading = [], (field, json_as_text, prefers_chats)
    for name, path in zip(domain_names(paths), paths, strict=True):
        files = [file for file in _files(path, set()) if not (left_out and file.resolve() in left_out)]
        domains.append(
            Domain(name, partial(_documents, path, files, *reading), files, (*reading, path.is_dir()))
        )
    return domains


def check_field(paths: Sequence[Path], field: str | None) -> None:
    """Raise unless some file has `field` in its first row, since a misspelt one would go unnoticed."""
    if field is None:
        return
    found: dict[str, None] = {}
    for file in chain.from_iterable(_files(path, set()) for path in paths):
        if not file.exists():
            raise FileNotFoundError(f"{file} does not exist")
        if suffix_of(file) in (".csv", ".tsv"):
            raise ValueError(f"--text-field reads JSON and parquet: save {file} in one of those")
        if suffix_of(file) in ROW_SUFFIXES and not file.is_file():
            return  # a pipe can be read only once
        with suppress(ValueError):  # reading the file will name the fault
            for _, row in islice(rows(file), 1) if suffix_of(file) in ROW_SUFFIXES else ():
                found |= dict.fromkeys(row if isinstance(row, dict) else ())
        if field in found:
            return
    known = (
        f"The fields are {', '.join(map(repr, found)):.200}" if found else "It is for JSON and parquet rows"
    )
    raise ValueError(f"no TEXT has the --text-field {field!r}. {known}")


def absolute(path: Path) -> Path:
    """Make a path absolute. Unlike `resolve`, this keeps the name of a symbolic link."""
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name


def uri_of(path: Path) -> str:
    """Name a path so that JSON can hold it, and another working folder finds it."""
    return absolute(path).as_uri()


def path_of(uri: str) -> Path:
    """Invert `uri_of`, also for a Windows drive or share, and for a name that is not UTF-8."""
    _, host, path, *_ = urlsplit(uri)
    name = os.fsdecode(unquote_to_bytes(path))
    has_drive = bool(Path(name[1:]).drive)
    return Path(name[1:] if has_drive else f"//{host}{name}" if host else name)


def domain_names(paths: Sequence[Path]) -> list[str]:
    """Name the domains, independently of the working folder, so that a resumed run has the same names."""
    paths = list(map(absolute, paths))
    names = [path.name for path in paths]
    if len(set(names)) < len(names):
        common = os.path.commonpath([path.parent for path in paths])
        names = [path.relative_to(common).as_posix() for path in paths]
    return list(map(as_utf8, names))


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
        if (
            child.name.startswith(".")
            or child in left_out
            or Folder(child).holds_model()
            or _is_output(child)
        ):
            continue
        # A pipe would block. A broken link is kept, so that reading it says what is missing.
        if child.is_file() or child.is_dir() or not child.exists():
            yield from _files(child, visited)


def _is_output(path: Path) -> bool:
    """Whether this command's standard output or error goes to the file, as in `turnout eval . > log`."""
    with suppress(OSError):
        return path.is_file() and any(os.path.samestat(path.stat(), os.fstat(stream)) for stream in (1, 2))
    return False


def _documents(
    root: Path, files: Sequence[Path], field: str | None, json_as_text: bool, prefers_chats: bool
) -> Iterator[Document]:
    has_warned = json_as_text
    for file in files:
        suffix = suffix_of(file)
        if suffix == ".json" and (json_as_text or _is_other_json(file, field, is_named=file == root)):
            if not has_warned:
                others = "" if file == root else f", and any like it in {root},"
                advice = "If its rows have their text in a field, name that with --text-field"
                warnings.warn(f"{file}{others} is read as raw JSON, with its keys. {advice}", stacklevel=1)
            has_warned = True
            yield pieces(file)
        elif suffix in ROW_SUFFIXES:
            yield from _examples(file, field, prefers_chats)
        else:
            yield pieces(file)


def _is_other_json(path: Path, field: str | None, *, is_named: bool) -> bool:
    """Whether a .json file is no data set, like a package.json. A named file of rows always is one."""
    if not path.is_file():
        return False
    try:
        with closing(rows(path)) as values:
            first = next(values, None)
            return (
                bool(first)
                and not is_example(first and first[1], field)
                and not (is_named and next(values, None))
            )
    except ValueError:
        return not is_named


def _examples(path: Path, field: str | None, prefers_chats: bool) -> Iterator[Document]:
    is_field_used = True
    for number, (where, row) in enumerate(rows(path)):
        has_field = isinstance(row, dict) and field in row
        is_field_used = has_field if number == 0 else is_field_used
        if has_field and not is_field_used:
            raise ValueError(f"{path}, {where} has the --text-field {field!r}, which the first row lacks")
        example = example_in(
            row, f"{path}, {where}", field if is_field_used else None, prefers_chat=prefers_chats
        )
        if isinstance(example, Chat):
            yield example
        else:
            yield [example[start : start + PIECE_LENGTH] for start in range(0, len(example), PIECE_LENGTH)]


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
