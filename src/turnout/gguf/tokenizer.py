"""A GGUF file's tokenizer as one of transformers, and back."""

from typing import Any

from turnout.gguf.container import GGUFFile


def tokenizer_from(file: GGUFFile) -> Any:
    raise NotImplementedError("coming in a few minutes")


def metadata_of(tokenizer: Any, vocabulary_size: int, config: Any) -> dict[str, Any]:
    raise NotImplementedError("coming in a few minutes")
