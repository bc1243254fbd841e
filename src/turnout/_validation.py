"""Checks shared by configs and file formats, and their failures as one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError


class Settings(BaseModel):
    """Options that users write. A misspelt key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def _readable(number: int) -> int:
    if number != 1:
        raise ValueError(f"this version of Turnout reads format 1, not {number}; upgrade Turnout")
    return number


FormatNumber = Annotated[int, AfterValidator(_readable)]


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn a failure to decode or validate into a ValueError that names `source` and the first fault."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not UTF-8 text: if it is text at all, save it as UTF-8") from error
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            raise ValueError(f"{source}: unknown key {key!r}") from error
        message = fault["msg"].removeprefix("Value error, ")
        raise ValueError(f"{source}: {key}: {message}" if key else f"{source}: {message}") from error
