"""Pydantic validation shared by configs and file formats, with one-line error messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

_Contents = TypeVar("_Contents", bound=BaseModel)
_MOST_JSON_BYTES = 1 << 30


class Settings(BaseModel):
    """The base class of options that users write. A misspelt key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class NewerFormatError(ValueError):
    """The file was written by a later version of Turnout."""


def formats_up_to(latest: int) -> AfterValidator:
    """Make the validator of a file's format number. Each kind of file has its own numbers."""

    def readable(number: int) -> int:
        if not 1 <= number <= latest:
            known = "format 1" if latest == 1 else f"formats 1 to {latest}"
            raise NewerFormatError(f"this version of Turnout reads {known}, not {number}; upgrade Turnout")
        return number

    return AfterValidator(readable)


FormatNumber = Annotated[int, formats_up_to(1)]


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn a failure to decode or validate into a ValueError that names `source` and the first fault."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not UTF-8 text: if it is text at all, save it as UTF-8") from error
    except ValidationError as error:
        # A later format may differ in any way, so its number is the fault to name.
        fault = min(error.errors(), key=lambda fault: fault["loc"] != ("format",))
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            raise ValueError(f"{source}: unknown key {key!r}") from error
        message = fault["msg"].removeprefix("Value error, ")
        is_newer = isinstance(fault.get("ctx", {}).get("error"), NewerFormatError)
        error_type = NewerFormatError if is_newer else ValueError
        raise error_type(f"{source}: {key}: {message}" if key else f"{source}: {message}") from error


def is_own_json(schema: type[BaseModel], path: Path) -> bool:
    """Whether Turnout wrote this JSON file, and so may replace it. A later version's file raises."""
    try:
        return "format" in read_json(schema, path).model_fields_set
    except NewerFormatError:
        raise
    except (OSError, ValueError):
        return False


def read_json(schema: type[_Contents], path: str | PathLike[str]) -> _Contents:
    if (size := Path(path).stat().st_size) > _MOST_JSON_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and Turnout's JSON files have at most 1 GiB")
    with reading(path):
        return schema.model_validate_json(Path(path).read_text(encoding="utf-8-sig"))
