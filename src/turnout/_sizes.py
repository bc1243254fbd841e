"""The check of a constructor's sizes. It stands apart so that the layer loads without pydantic."""

from numbers import Integral


def check_sizes(*, least: int = 1, **sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or isinstance(size, bool) or int(size) < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, got {size!r}")
