"""llama.cpp's pre-tokenizers. A GGUF file names one, which says how text is split before the BPE merges."""

import random
from functools import cache
from typing import Any, NamedTuple

from tokenizers import Regex, pre_tokenizers


class PreTokenizer(NamedTuple):
    """Patterns, each of which splits the words of the one before, and the defaults that go with them."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges give
    add_bos: bool = False
    approximates: tuple[str, ...] = ()  # the model's own patterns, where llama.cpp's differ


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _gpt4(letter: str, number: str) -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _gpt4o(upper: str, lower: str) -> tuple[str]:
    words = f"{_LEAD}{upper}*{lower}+{_CONTRACTION}?|{_LEAD}{upper}+{lower}*{_CONTRACTION}?"
    return (words + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES,)


def _deepseek(spaces: str, number: str) -> tuple[str, ...]:
    """Make DeepSeek V2's patterns. Its ranges span some spaces, and those in `spaces` are left out."""
    omitted = (  # it lists the letters that have a case, but not these
        r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\ua7ff\uab30-\uab6f"
        r"\x{10570}-\x{105bf}\x{10d50}-\x{10d8f}\x{16e40}-\x{1dfff}"
    )
    return (
        r"[\r\n]",
        rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{omitted}]]+",
        rf"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002&&[^{spaces}]]+",
        r"\s+$",
        rf"[\u0800-\u9fa5\uac00-\ud7ff&&[^{spaces}]]+",
        number,
    )


_LLAMA3 = _gpt4(r"\p{L}", r"\p{N}{1,3}")
_TABLE = {  # of several names, the first is written
    "gpt-2 olmo mpt": PreTokenizer((_GPT2,)),
    "refact starcoder smollm command-r": PreTokenizer((r"\p{N}", _GPT2)),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_gpt4(r"\p{L}", r"\p{N}")),
    "qwen35": PreTokenizer(_gpt4(r"\p{L}\p{M}", r"\p{N}")),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_LLAMA3),
    "llama-bpe llama3 llama-v3": PreTokenizer(_LLAMA3, ignore_merges=True, add_bos=True),
    "glm4": PreTokenizer(_LLAMA3, ignore_merges=True),
    "gpt-4o": PreTokenizer(
        _gpt4o(r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"),  # it knows the case of ASCII letters only
        approximates=_gpt4o(r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"),
    ),
    "deepseek-llm": PreTokenizer(_deepseek(r"\s", r"\p{N}+"), approximates=_deepseek(" ", r"\p{N}")),
    "deepseek-v3": PreTokenizer(
        (
            r"\p{N}{1,3}",
            r"[\u3040-\u30ff\u4e00-\u9fa5]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
            + _SPACES,
        )
    ),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
PRE_TOKENIZERS = {name: entry for names, entry in _TABLE.items() for name in names.split()}


def splitter(patterns: tuple[str, ...]) -> Any:
    """Build the `tokenizers` pre-tokenizer that splits by these patterns, and then spells out the bytes."""
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )


def words_of(pre_tokenizer: Any, text: str) -> list[str]:
    return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)] if pre_tokenizer else [text]


def names_of(pre_tokenizer: Any) -> list[str]:
    """List the names that split text as `pre_tokenizer` does. One split has many spellings, so it is run."""
    words = words_of(pre_tokenizer, probe())
    return [
        name
        for name, entry in PRE_TOKENIZERS.items()
        if any(
            words == _probe_words(patterns) for patterns in (entry.patterns, entry.approximates) if patterns
        )
    ]


@cache
def probe() -> str:
    """Make a text in which the kinds of character that pre-tokenizers tell apart follow each other."""
    atoms = [
        *'aZéÉßжЖω中あア한กकक़אﬁ²½٣７_-/.,!?$+<^`|~("。，’€😀\t\n\r\u0301\u093f\u200d\u00a0\u3000',
        *("word", "Word", "WORD", "'s", "'T", "'re", "'ve", "'m", "'ll", "'d", "7", "42", "1234567"),
        *(" ", " ", " ", " ", "  ", "    ", "\n\n", "\r\n", "...", "中文"),
    ]
    return "a" + "".join(random.Random(0).choices(atoms, k=4000)) + " "


@cache
def _probe_words(patterns: tuple[str, ...]) -> list[str]:
    return words_of(splitter(patterns), probe())
