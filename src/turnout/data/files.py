"""Streaming one data file: plain text in pieces, or the rows of JSON Lines, a JSON array or parquet."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import ijson
from pydantic_core import from_json

from turnout._validation import reading

PIECE_LENGTH = 1 << 20  # characters
ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
_LONGEST_JSON_LINE = 1 << 28
_PARQUET_ROWS = 256  # read at a time. A row may be a whole book.

Rows = Generator[tuple[str, Any], None, None]  # where each is, such as "line 3", and its value


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def suffix_of(path: Path) -> str:
    """Return the suffix that tells a file's format: ".jsonl" for both a.JSONL and a.jsonl.gz."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _DECOMPRESSORS else name.suffix


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    with path.open("rb") as file:
        if not (decompressor := _DECOMPRESSORS.get(path.suffix.lower())):
            yield file
            return
        try:
            with io.BufferedReader(decompressor(file)) as unpacked:
                yield unpacked
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path} is cut short, damaged or no {path.suffix} file: {error}") from error


def pieces(path: Path) -> Iterator[str]:
    """Read a text file. Pieces end with a line where they can, so a tokenizer seldom sees half a word."""
    with reading(path), _opened(path) as stream, io.TextIOWrapper(stream, "utf-8-sig") as file:
        while piece := file.read(PIECE_LENGTH) + file.readline(PIECE_LENGTH):
            if "\0" in piece:
                raise ValueError(f"{path} is not UTF-8 text: it holds NUL bytes")
            yield piece


def rows(path: Path) -> Rows:
    """Read a file with one of the `ROW_SUFFIXES`. Its contents tell JSON Lines from a JSON array."""
    if suffix_of(path) == ".parquet":
        yield from _parquet_rows(path)
        return
    with reading(path), _opened(path) as stream:
        if stream.peek(3).startswith(codecs.BOM_UTF8):
            stream.read(3)
        start = stream.peek().lstrip()
        if start.startswith(b"["):
            yield from _json_values(path, stream, "item")
        elif start.partition(b"\n")[0].strip() == b"{":  # indented objects, as jq prints them
            yield from _json_values(path, stream, "")
        else:
            with io.TextIOWrapper(stream, "utf-8") as file:
                yield from _json_lines(path, file)


def _json_lines(path: Path, file: IO[str]) -> Rows:
    for number, line in enumerate(iter(partial(file.readline, _LONGEST_JSON_LINE), ""), start=1):
        if len(line) == _LONGEST_JSON_LINE:
            raise ValueError(f"{path}, line {number} is past the limit of {len(line):,} characters")
        if line.isspace():
            continue
        try:
            value = from_json(line.rstrip("\n"))
        except ValueError as error:
            reason = str(error).replace("line 1 column", "column")
            raise ValueError(f"{path}, line {number} is not JSON: {reason}") from error
        yield f"line {number}", value


def _json_values(path: Path, stream: IO[bytes], prefix: str) -> Rows:
    number = 0
    try:
        for number, value in enumerate(ijson.items(stream, prefix, multiple_values=True), 1):
            yield f"item {number}", value
    except ijson.JSONError as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise ValueError(f"{path}, item {number + 1} is not JSON: {reason.splitlines()[0]}") from error


def _parquet_rows(path: Path) -> Rows:
    import pyarrow
    from pyarrow import parquet

    try:
        with path.open("rb") as file:
            batches = parquet.ParquetFile(file, buffer_size=1 << 20).iter_batches(_PARQUET_ROWS)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield f"row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        if getattr(error, "filename", None):
            raise
        raise ValueError(f"{path} is cut short, damaged or no parquet file: {error}") from error
