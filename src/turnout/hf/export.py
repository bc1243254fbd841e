"""Exports a model for stock transformers. A reload must give the same logits and tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from turnout.hf.quiet import quietly

_LARGEST_ERROR = 1e-3  # rounding in float32 gives about 1e-6
_PROBE_SHAPE = (9, 256)
_PROBE_TEXT = " Two  spaces,\ta tab, café, 1234\n"


@dataclass(frozen=True)
class Translation:
    """A Turnout model as a transformers model type, config and state dict."""

    model_type: str
    settings: dict[str, Any]
    weights: dict[str, Tensor]


def new_tokenizer(definition: str | None, end_of_document: int) -> PreTrainedTokenizerFast:
    """Build a tokenizer from the text of a tokenizer.json, or a byte-level one if `definition` is None."""
    tokenizer = _byte_tokenizer() if definition is None else Tokenizer.from_str(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.post_processor = None  # it would add tokens that training never saw
    if tokenizer.id_to_token(end_of_document) is None:
        names = (f"<|end_of_document{number or ''}|>" for number in count())
        tokenizer.add_special_tokens([next(name for name in names if tokenizer.token_to_id(name) is None)])
    if (end := tokenizer.id_to_token(end_of_document)) is None:
        raise ValueError(f"the tokenizer's ids have gaps, so it cannot take token {end_of_document}")
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=end,
        pad_token=end,
        split_special_tokens=True,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def _byte_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def meta_model_of(translation: Translation, tokenizer: PreTrainedTokenizerFast, dtype: torch.dtype) -> Any:
    ends = {"bos_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(translation.model_type, **translation.settings, **ends)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def save_translation(
    folder: Path,
    translation: Translation,
    tokenizer: PreTrainedTokenizerFast,
    original: Callable[[Tensor], Tensor],
    dtype: torch.dtype,
) -> float:
    """Save model and tokenizer, reload, and return relative logit error against `original`, in float32."""
    with quietly(f"cannot write {folder}"):
        model = meta_model_of(translation, tokenizer, dtype)
        model.load_state_dict(translation.weights, assign=True)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    with quietly("transformers cannot run the exported model"):
        error = _difference(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), original)
        reloaded = AutoTokenizer.from_pretrained(folder)
        same_tokens = reloaded.encode(_PROBE_TEXT) == tokenizer.encode(_PROBE_TEXT)
    if not error <= _LARGEST_ERROR:
        raise ValueError(f"the exported logits differ from the run's by {error:.1%}: nothing was written")
    if not same_tokens:
        raise ValueError("the exported tokenizer gives other tokens once reloaded: nothing was written")
    return error


@torch.no_grad()
def _difference(model: Any, original: Callable[[Tensor], Tensor]) -> float:
    """Median over random sequences of the worst relative logit error: rounding can flip near-tied experts."""
    generator, errors = torch.Generator().manual_seed(0), []
    for tokens in torch.randint(model.config.vocab_size, _PROBE_SHAPE, generator=generator).split(1):
        expected = original(tokens)
        errors.append(((model(tokens).logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    return float(torch.stack(errors).median())
