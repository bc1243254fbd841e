"""Changing one of transformers' objects for a while, where it offers no hook."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(holder: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of one object for the length of a block."""
    own = vars(holder)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
