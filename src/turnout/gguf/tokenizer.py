"""A GGUF file's tokenizer as one of transformers, and back.

Reading follows llama.cpp, so that both give a text the same tokens. transformers' own reader splits the text
of Granite, GLM and DeepSeek otherwise, and drops DeepSeek's special tokens.
"""

import json
import re
import unicodedata
import warnings
from typing import Any

from gguf import TokenType
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

from turnout.gguf.container import GGUFFile
from turnout.gguf.pre_tokenizers import PRE_TOKENIZERS, names_of, probe, splitter, words_of

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' names, and GGUF's
_WHOLE = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)  # found in the text before splitting
_SPACE = "▁"
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_NO_MERGE = "<none> <none>"  # llama.cpp needs a list of merges, and the `gguf` package writes no empty one
_USUAL_PRE_TOKENIZER = {"olmoe": "olmo", "glm4_moe": "glm4"}  # among those that split alike
# llama.cpp takes these for special tokens that end an answer, whatever the file says.
_ENDINGS = frozenset({
    "</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>",
    "<end_of_turn>", "<|end|>", "<|return|>", "<|call|>", "<｜end▁of▁sentence｜>",
})  # fmt: skip


class _Vocabulary(BaseModel):
    """The keys under tokenizer.ggml."""

    model_config = ConfigDict(strict=True)

    model: str
    pre: str = ""
    tokens: list[str] = Field(min_length=1)
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: NonNegativeInt | None = None
    eos_token_id: NonNegativeInt | None = None
    eot_token_id: NonNegativeInt | None = None
    eom_token_id: NonNegativeInt | None = None
    unknown_token_id: NonNegativeInt | None = None
    padding_token_id: NonNegativeInt | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True


def tokenizer_from(file: GGUFFile) -> PreTrainedTokenizerFast:
    """Build the tokenizer that a GGUF file describes. transformers runs its chat templates in a sandbox."""
    try:
        return _tokenizer(_vocabulary(file), _templates(file.metadata))
    except ValueError as error:
        raise ValueError(f"cannot read the tokenizer of {file.paths[0]}: {error}") from error


def end_tokens(file: GGUFFile) -> list[int]:
    """List the tokens at which llama.cpp ends an answer. The file's EOS comes first."""
    tokens = file.metadata.get(f"{_PREFIX}tokens")
    tokens = tokens if isinstance(tokens, list) else []
    named = {token: number for number, token in enumerate(tokens) if token in _ENDINGS}
    if {"<|return|>", "<|call|>"} <= named.keys():
        named.pop("<|end|>", None)  # in gpt-oss it only ends the reasoning
    stated = [file.metadata.get(f"{_PREFIX}{role}_token_id") for role in ("eos", "eot", "eom")]
    return list(dict.fromkeys(_valid_ids([*stated, *named.values()], len(tokens))))


def _vocabulary(file: GGUFFile) -> _Vocabulary:
    keys = {
        key.removeprefix(_PREFIX): value for key, value in file.metadata.items() if key.startswith(_PREFIX)
    }
    if (kind := keys.get("model", "none")) not in ("gpt2", "llama"):
        raise ValueError(
            "the file holds none: convert the model again, with its tokenizer"
            if kind in ("none", "no_vocab")
            else f"it is of the kind {kind!r:.40}, and Turnout reads 'gpt2' (BPE) and 'llama' (SentencePiece)"
        )
    defaults = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} if kind == "llama" else {}
    try:
        vocabulary = _Vocabulary.model_validate(defaults | keys)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{_PREFIX}{first['loc'][0]} is damaged: {first['msg'].lower()}") from None
    size = len(vocabulary.tokens)
    vocabulary.tokens = [token or f"[EMPTY_{number}]" for number, token in enumerate(vocabulary.tokens)]
    vocabulary.token_type = vocabulary.token_type or [TokenType.NORMAL] * size
    vocabulary.scores = vocabulary.scores or [0.0] * size
    if min(len(vocabulary.token_type), len(vocabulary.scores)) < size:
        raise ValueError(f"it has {size:,} tokens, but fewer types or scores")
    if len(set(vocabulary.tokens)) < size:
        raise ValueError("it holds a token twice, which llama.cpp refuses too")
    if re.search("[\ud800-\udfff]", "".join(vocabulary.tokens)):
        raise ValueError("it holds a token that is not UTF-8")
    return vocabulary


def _tokenizer(
    vocabulary: _Vocabulary, chat_template: str | dict[str, str] | None
) -> PreTrainedTokenizerFast:
    pairs = zip(vocabulary.tokens, vocabulary.token_type, strict=False)
    types = {
        token: TokenType.CONTROL if token in _ENDINGS and kind not in _WHOLE else kind
        for token, kind in pairs
    }
    while types and next(reversed(types.values())) == TokenType.UNUSED:  # padding to the embedding's rows
        types.popitem()
    ids = {token: number for number, token in enumerate(types)}
    backend, add_bos = (
        _byte_level(vocabulary, ids) if vocabulary.model == "gpt2" else _sentencepiece(vocabulary, ids)
    )
    backend.add_tokens(
        [
            AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)
            for token, kind in types.items()
            if kind in _WHOLE
        ]
    )
    tokenizer: Any = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=chat_template,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )
    for role, key in _ROLES.items():  # only now, or an ordinary token with a role would be found in words
        for number in _valid_ids([getattr(vocabulary, f"{key}_token_id")], len(ids)):
            setattr(tokenizer, f"{role}_token", vocabulary.tokens[number])
    tokenizer.add_bos_token = add_bos if vocabulary.add_bos_token is None else vocabulary.add_bos_token
    tokenizer.add_eos_token = vocabulary.add_eos_token
    return tokenizer


def _byte_level(vocabulary: _Vocabulary, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Build a byte-level BPE tokenizer, and say whether it adds BOS by default."""
    if not vocabulary.pre:
        message = (
            "the GGUF file names no pre-tokenizer, so text is split badly, as in llama.cpp: convert it again"
        )
        warnings.warn(message, stacklevel=1)
    if not (entry := PRE_TOKENIZERS.get(vocabulary.pre or "default")):
        raise ValueError(
            f"its pre-tokenizer is {vocabulary.pre!r:.40}, and Turnout knows {', '.join(PRE_TOKENIZERS)}"
        )
    pairs = (merge.partition(" ") for merge in dict.fromkeys(vocabulary.merges))
    merges = [
        (left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids
    ]
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=entry.ignore_merges))
    backend.pre_tokenizer, backend.decoder = splitter(entry.patterns), decoders.ByteLevel()
    return backend, entry.add_bos


def _sentencepiece(vocabulary: _Vocabulary, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Build a SentencePiece tokenizer, which merges first the pair that makes the token of highest score."""
    if not ids.keys() >= _BYTE_TOKENS:
        raise ValueError("it is SentencePiece, and lacks the tokens <0x00> to <0xFF> that llama.cpp needs")
    normal = {token: n for token, n in ids.items() if vocabulary.token_type[n] == TokenType.NORMAL}
    if max(map(len, normal), default=0) > 1024:  # finding merges takes the square of that
        raise ValueError("it holds a token of more than 1,024 characters")
    scores = {token: vocabulary.scores[number] for token, number in normal.items()}
    if len(set(scores.values())) == 1 and sum(len(token) > 1 for token in normal) > 1:
        message = (
            "the GGUF file's tokens have no scores: they merge in their order, and llama.cpp's may differ"
        )
        warnings.warn(message, stacklevel=1)
        scores = {token: -number for token, number in normal.items()}
    backend = Tokenizer(models.BPE(ids, generate_merges(normal, scores), byte_fallback=True))
    # Unlike Metaspace, this also puts a space before a space, and after a special token.
    before = [normalizers.Prepend(_SPACE)] if vocabulary.add_space_prefix else []
    backend.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", _SPACE)])
    after = [decoders.Strip(" ", left=1)] if vocabulary.add_space_prefix else []
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *after]
    )
    return backend, True


def _templates(metadata: dict[str, Any]) -> str | dict[str, str] | None:
    templates = {
        _template_name(key[len(_TEMPLATE) + 1 :] or "default"): value
        for key, value in metadata.items()
        if f"{key}.".startswith(f"{_TEMPLATE}.") and value != ""
    }
    if not all(isinstance(template, str) for template in templates.values()):
        raise ValueError(f"{_TEMPLATE} is not text")
    return templates if templates.keys() - {"default"} else templates.get("default")


def _template_name(name: str) -> str:
    return re.sub("[^A-Za-z0-9]", "_", name)  # it becomes the name of a file when the tokenizer is saved


def _valid_ids(candidates: list[Any], size: int) -> list[int]:
    return [number for number in candidates if type(number) is int and 0 <= number < size]


def metadata_of(tokenizer: Any, vocabulary_size: int, config: Any) -> dict[str, Any]:
    """Make a GGUF file's tokenizer.* keys, or raise if llama.cpp would give a text other tokens.

    Three differences are allowed, because published models have them: llama.cpp does not normalise text to
    NFC, puts SentencePiece's leading space also before a space and after special tokens, and approximates the
    pre-tokenizers of gpt-oss and DeepSeek V2.

    Args:
        vocabulary_size: the rows of the embedding, to which the tokens are padded.
        config: the model's. Its token ids stand in for those that the tokenizer lacks, and add further EOS.
    """
    try:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None or not isinstance(backend.model, models.BPE):
            raise ValueError("it is neither byte-level BPE nor SentencePiece BPE in a tokenizer.json")
        model = json.loads(backend.to_str())["model"]
        for option in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
            if model[option]:
                raise ValueError(f"it has a {option}")
        keys = _token_keys(tokenizer, vocabulary_size, model)
        normal = [token for token, kind in zip(*keys.values(), strict=True) if kind == TokenType.NORMAL]
        if model["byte_fallback"] and model["vocab"].keys() >= _BYTE_TOKENS:
            keys |= _sentencepiece_keys(backend, model, keys["tokens"], normal)
        else:
            keys |= _byte_level_keys(backend, model, normal, getattr(config, "model_type", ""))
        keys |= _role_keys(tokenizer, vocabulary_size, config)
        keys["clean_spaces"] = bool(tokenizer.clean_up_tokenization_spaces)
    except ValueError as error:
        way_out = "Save the model as a folder, which keeps any tokenizer"
        raise ValueError(f"llama.cpp cannot run this model's tokenizer: {error}. {way_out}") from error
    metadata = {_PREFIX + key: value for key, value in keys.items()}
    templates = tokenizer.chat_template or {}
    named = (
        {"default": templates}
        if isinstance(templates, str)
        else {_template_name(n): t for n, t in templates.items()}
    )
    metadata |= {_TEMPLATE if name == "default" else f"{_TEMPLATE}.{name}": t for name, t in named.items()}
    if others := [name for name in named if name != "default"]:
        metadata[f"{_TEMPLATE}s"] = others
    return metadata


def _token_keys(tokenizer: Any, size: int, model: dict[str, Any]) -> dict[str, Any]:
    """List the tokens and their types."""
    added = tokenizer.added_tokens_decoder
    texts = {number: token for token, number in model["vocab"].items()}
    texts |= {number: token.content for number, token in added.items()}
    if (highest := max(texts, default=0)) >= size:
        raise ValueError(f"it has a token {highest:,}, and the model has only {size:,} embeddings")
    for token in added.values():
        if token.lstrip or token.rstrip or token.single_word:
            raise ValueError(f"its token {token.content!r} strips spaces, or must stand alone as a word")

    def type_of(number: int, token: str) -> TokenType:
        if model["byte_fallback"] and token in _BYTE_TOKENS:
            return TokenType.BYTE
        if number in added:  # chat markers are often not marked as special, and would then be printed
            is_special = added[number].special or re.fullmatch(r"<[|｜].*[|｜]>", token)
            return TokenType.CONTROL if is_special else TokenType.USER_DEFINED
        return TokenType.UNUSED if token == f"[PAD{number}]" else TokenType.NORMAL

    tokens = [texts.get(number, f"[PAD{number}]") for number in range(size)]
    if len(set(tokens)) < size:
        raise ValueError("it gives two tokens the same text")
    return {"tokens": tokens, "token_type": [int(type_of(*pair)) for pair in enumerate(tokens)]}


def _prepared(backend: Tokenizer, text: str) -> str:
    """Normalise and split a text, and join it again: what the merges get."""
    normalized = backend.normalizer.normalize_str(text) if backend.normalizer else text
    return "".join(words_of(backend.pre_tokenizer, normalized))


def _merged(model: dict[str, Any], words: list[str]) -> dict[str, int]:
    """Count the tokens that the merges alone make of each word."""
    plain = models.BPE(
        model["vocab"], list(map(tuple, model["merges"])), byte_fallback=model["byte_fallback"]
    )
    return {word: len(plain.tokenize(word)) for word in words}


def _byte_level_keys(
    backend: Tokenizer, model: dict[str, Any], normal: list[str], family: str
) -> dict[str, Any]:
    letters, text = bytes_to_unicode(), unicodedata.normalize("NFC", probe())
    if _prepared(backend, text) != "".join(letters[byte] for byte in text.encode()):
        raise ValueError(
            "it is not byte-level, or it changes the text, as by lower-casing it or adding a space"
        )
    possible = (letter for byte, letter in letters.items() if byte < 0xC0 or 0xC2 <= byte <= 0xF4)  # in UTF-8
    if model["unk_token"] and not all(letter in model["vocab"] for letter in possible):
        raise ValueError("it has no token for some bytes, which llama.cpp would drop")
    names = names_of(backend.pre_tokenizer)
    if not model["merges"] and not model["ignore_merges"]:  # every byte is a token, however the text is split
        names = names or ["gpt-2"]
    if not names:
        raise ValueError(f"it splits text unlike each of these pre-tokenizers: {', '.join(PRE_TOKENIZERS)}")
    alike = [name for name in names if PRE_TOKENIZERS[name].ignore_merges == model["ignore_merges"]]
    # gpt-oss asks for ignore_merges, and llama.cpp runs it without.
    if not alike and names != ["gpt-4o"] and max(_merged(model, normal).values(), default=1) > 1:
        raise ValueError(f"it sets ignore_merges, and llama.cpp's {names[0]} would split some of its tokens")
    names, usual = alike or names, _USUAL_PRE_TOKENIZER.get(family)
    merges = [" ".join(pair) for pair in model["merges"]] or [_NO_MERGE]
    return {"model": "gpt2", "pre": usual if usual in names else names[0], "merges": merges}


def _sentencepiece_keys(
    backend: Tokenizer, model: dict[str, Any], tokens: list[str], normal: list[str]
) -> dict[str, Any]:
    text = unicodedata.normalize("NFC", probe())
    prepared = _prepared(backend, text)
    if prepared.removeprefix(_SPACE) != text.replace(" ", _SPACE):
        raise ValueError("it changes the text, as by lower-casing it or dropping spaces")
    # llama.cpp does not split the text, and merges any two neighbours that together are a token.
    for token in normal:
        if len(words_of(backend.pre_tokenizer, token)) > 1:
            raise ValueError(f"it splits {token!r}, which llama.cpp would take as one token")
    if unmerged := [token for token, count in _merged(model, normal).items() if count == 2]:
        raise ValueError(f"it has no merge for the two halves of {unmerged[0]!r}, which llama.cpp would join")
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prepared[0] == _SPACE}


def _role_keys(tokenizer: Any, size: int, config: Any) -> dict[str, Any]:
    """Find the ids of BOS, EOS and the like, and whether the tokenizer adds them to a text."""
    marked, plain = tokenizer("a")["input_ids"], tokenizer("a", add_special_tokens=False)["input_ids"]
    start = marked.index(plain[0]) if plain else 0
    put = {"bos": marked[:start], "eos": marked[start + len(plain) :]}
    if max(map(len, put.values())) > 1:
        raise ValueError("it puts more than one token before or after a text")
    keys: dict[str, Any] = {f"add_{role}_token": bool(tokens) for role, tokens in put.items()}
    for role, key in _ROLES.items():
        stated = getattr(config, f"{role}_token_id", None)
        found = [*put.get(role, []), getattr(tokenizer, f"{role}_token_id")]
        found = _valid_ids(found + (list(stated) if isinstance(stated, list | tuple) else [stated]), size)
        # Further ends count only if they are special: a config may still hold its class's default.
        found[1:] = [number for number in found[1:] if number in tokenizer.added_tokens_decoder]
        names = (key, "eot", "eom") if role == "eos" else (key,)
        keys |= {f"{name}_token_id": n for name, n in zip(names, dict.fromkeys(found), strict=False)}
    return keys
