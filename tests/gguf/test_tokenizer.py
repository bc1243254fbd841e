"""Tokenizers to and from GGUF, against their originals and against llama.cpp."""

import json
import random
import warnings
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from gguf import TokenType
from jinja2.exceptions import SecurityError
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS as SPLITS
from transformers.tokenization_utils_base import generate_merges

from tests.gguf import llama_cpp
from tests.hf.families import byte_tokenizer
from turnout.gguf.container import GGUFFile, write
from turnout.gguf.tokenizer import end_tokens, metadata_of, tokenizer_from
from turnout.hf.export import new_tokenizer

ATOMS = [
    *"The train's WE'LL camelCase naïve Привет мир 你好 カタカナ 한국어 مرحبا हिन्दी 🚂 1 23 45678 ½".split(),  # noqa: SIM905
    *(".", "?!", "--", "://", "_x", "，", "$", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "    "),
    *[" "] * 9,
]
SPECIAL = ["<｜begin▁of▁text｜>", "<|end|>"]
MARKERS = [*SPECIAL, "<think>", "<|user|>"]


def texts(count, atoms=ATOMS, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices(atoms, k=12)) for _ in range(count)]


TEXTS = ["", " ", *texts(100, seed=1), *texts(40, ATOMS + MARKERS * 3), "unseen: Ωμέγα ᚠ 𝐀 \x01"]


def split_by(*steps):
    splits = [pre.Split(Regex(step), "isolated") if isinstance(step, str) else step for step in steps]
    return pre.Sequence([*splits, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


CJK = "[一-龥\u3040-ゟ゠-ヿ]+"
PUNCTUATION = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~]"""
PUBLISHED = {  # each as its tokenizer.json spells it
    "gpt-2": lambda: pre.ByteLevel(add_prefix_space=False),
    "refact": lambda: pre.Sequence([pre.Digits(individual_digits=True), PUBLISHED["gpt-2"]()]),
    "qwen2": lambda: transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer,
    "qwen35": lambda: split_by(SPLITS["qwen35"]),
    "gpt-4o": lambda: split_by(SPLITS["gpt-4o"]),
    "dbrx": lambda: split_by(SPLITS["llama3"]),
    "deepseek-v3": lambda: split_by(
        r"\p{N}{1,3}",
        CJK,
        PUNCTUATION + r"[A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    "deepseek-llm": lambda: split_by(
        "[\r\n]",
        r"\s?[A-Za-zÀ-ÖØ-öø-ƺΑ-ωЀ-ҁﬀ-ﬆ]+",  # the scripts in use here
        "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+",
        r"\s+$",
        "[一-龥ࠀ-一가-\ud7ff]+",
        pre.Digits(individual_digits=True),
    ),
}


@cache
def trained(name):
    """A definition whose merges cross every boundary, so that any other split gives other tokens."""
    tokenizer = Tokenizer(models.BPE())
    if name == "bytes":
        tokenizer.pre_tokenizer, tokenizer.decoder = split_by(), decoders.ByteLevel()
    options = {"initial_alphabet": pre.ByteLevel.alphabet()} if name == "bytes" else {}
    lines = texts(300) if name == "bytes" else [line.replace(" ", "▁") for line in texts(300)]
    tokenizer.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=700, show_progress=False, **options))
    return tokenizer.to_str()


def byte_level(name="gpt-2", **parts):
    backend = Tokenizer.from_str(trained("bytes"))
    backend.pre_tokenizer = PUBLISHED[name]()
    for part, value in parts.items():
        setattr(backend.model if hasattr(backend.model, part) else backend, part, value)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=SPECIAL[0], eos_token=SPECIAL[1]
    )
    tokenizer.add_tokens(MARKERS[2:])
    return tokenizer


def sentencepiece(drop_merges_of=None, **options):
    pieces = list(json.loads(trained("text"))["model"]["vocab"])
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    merges = generate_merges({piece: number for number, piece in enumerate(pieces)})
    merges = [pair for pair in merges if "".join(pair) != drop_merges_of]
    vocab = {token: number for number, token in enumerate(tokens)}
    return transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True, **options)


def saved(path, tokenizer, config=None, padding=3, **changes):
    metadata = metadata_of(tokenizer, len(tokenizer) + padding, config)
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    write(path / "vocabulary.gguf", {"general.architecture": "llama"} | metadata, [])
    return GGUFFile.open(path / "vocabulary.gguf")


def ids(tokenizer, lines=TEXTS):
    return tokenizer(lines)["input_ids"]


# llama.cpp gives some characters other classes than these two tokenizers do.
UNLIKE = {"gpt-4o": ("Привет", "हिन्दी"), "deepseek-llm": ("\u3000", "23", "45678", "1", "½")}
OTHERS = {
    "sentencepiece": sentencepiece,
    "no space": lambda: sentencepiece(add_prefix_space=False),
    "tests": byte_tokenizer,
    "export": lambda: new_tokenizer(None, 256),
}


def original_and_texts(name):
    if name == "sentencepiece":  # its leading space differs before a space
        return sentencepiece(), [text for text in TEXTS if not text.startswith(" ")]
    lines = [text for text in TEXTS if not any(atom in text for atom in UNLIKE.get(name, ()))]
    return OTHERS[name]() if name in OTHERS else byte_level(name), lines


@pytest.mark.parametrize("name", [*PUBLISHED, *OTHERS])
def test_a_tokenizer_comes_back_from_its_file(tmp_path, name):
    original, lines = original_and_texts(name)
    file = saved(tmp_path, original)
    assert name in OTHERS or file.metadata["tokenizer.ggml.pre"] == name
    read = tokenizer_from(file)
    assert len(lines) > 20
    assert ids(read, lines) == ids(original, lines)
    assert read.get_vocab() == original.get_vocab()
    assert (read.bos_token, read.eos_token) == (original.bos_token, original.eos_token)
    plain = [text for text in TEXTS if name in PUBLISHED or "▁" not in text]  # SentencePiece's space
    assert [read.decode(read.encode(text, add_special_tokens=False)) for text in plain] == plain
    assert metadata_of(read, len(original) + 3, None).items() <= file.metadata.items()
    read.save_pretrained(tmp_path)
    assert ids(transformers.AutoTokenizer.from_pretrained(tmp_path)) == ids(read)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PUBLISHED, *OTHERS])
def test_llama_cpp_gives_the_same_tokens(tmp_path, name):
    original, lines = original_and_texts(name)
    file = saved(tmp_path, original)
    assert llama_cpp.tokenize_each(file.paths[0], lines) == ids(original, lines)
    # Versions of llama.cpp disagree on whether gpt-4o's letters include vowel signs.
    lines = [f"<s>{text}</s> a" for text in TEXTS if name != "gpt-4o" or "हिन्दी" not in text]
    assert llama_cpp.tokenize_each(file.paths[0], lines) == ids(tokenizer_from(file), lines)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm4", "olmo", "llama-bpe", "default"])
def test_llama_cpp_agrees_on_other_pre_tokenizers(tmp_path, name):
    file = saved(tmp_path, byte_level(), pre=name)
    assert llama_cpp.tokenize_each(file.paths[0], TEXTS) == ids(tokenizer_from(file))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("llama-spm", "refact"),
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in ("qwen2", "qwen35", "deepseek-llm", "mpt")
        ),
    ],
)
def test_published_vocabularies_both_ways(tmp_path, name):
    path = llama_cpp.installed(f"source/models/ggml-vocab-{name}.gguf")
    read = tokenizer_from(GGUFFile.open(path))
    lines = TEXTS + texts(30, [" ", "a", "\n", "</s>", *read.get_added_vocab()])
    lines += [" " * count + "x" for count in range(40)] + Path(__file__).read_text().split("\n\n")
    assert ids(read, lines) == llama_cpp.tokenize_each(path, lines)
    assert ids(read, lines) == llama_cpp.tokenize_each(saved(tmp_path, read).paths[0], lines)


def test_roles_and_types(tmp_path):
    tokenizer = byte_level()
    tokenizer.add_bos_token = tokenizer.add_eos_token = True
    bos, eos, think, user = tokenizer.convert_tokens_to_ids(MARKERS)
    config = SimpleNamespace(
        model_type="olmoe", bos_token_id=1, eos_token_id=[2, eos, user], pad_token_id=9999
    )
    file = saved(tmp_path, tokenizer, config, padding=2)
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in file.metadata.items()}
    roles = {key: value for key, value in keys.items() if key.endswith("_token_id")}
    assert roles == {"bos_token_id": bos, "eos_token_id": eos, "eot_token_id": user}
    types = " ".join(TokenType(kind).name for kind in keys["token_type"][bos - 1 :])
    assert types == "NORMAL CONTROL CONTROL USER_DEFINED CONTROL UNUSED UNUSED"
    assert (keys["pre"], end_tokens(file)) == ("olmo", [eos, user])
    read = tokenizer_from(file)
    assert read.encode("<think>") == [bos, think, eos]
    assert read.decode([bos, think, user], skip_special_tokens=True) == "<think>"


def test_gpt_oss_goes_on_after_its_reasoning(tmp_path):
    tokenizer = byte_level("gpt-4o", ignore_merges=True)
    tokenizer.add_special_tokens({"eos_token": "<|return|>", "pad_token": "<|call|>"})
    assert tokenizer.convert_ids_to_tokens(end_tokens(saved(tmp_path, tokenizer))) == [
        "<|return|>",
        "<|call|>",
    ]


def test_an_ordinary_token_with_a_role_does_not_split_words(tmp_path):
    tokenizer = byte_level()
    read = tokenizer_from(saved(tmp_path, tokenizer, padding_token_id=tokenizer.get_vocab()["a"]))
    assert (read.pad_token, ids(read)) == ("a", ids(tokenizer))


def test_glm_is_recognised(tmp_path):
    glm = saved(tmp_path, byte_level("dbrx", ignore_merges=True), SimpleNamespace(model_type="glm4_moe"))
    assert glm.metadata["tokenizer.ggml.pre"] == "glm4"


def with_token(token):
    tokenizer = byte_level()
    tokenizer.add_tokens([token])
    return tokenizer


def from_model(model, **parts):
    backend = Tokenizer(model)
    for part, value in parts.items():
        setattr(backend, part, value)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def changed(tokenizer, **parts):
    for part, value in parts.items():
        setattr(tokenizer.backend_tokenizer, part, value)
    return tokenizer


LETTERS = {letter: number for number, letter in enumerate([*pre.ByteLevel.alphabet(), "ab"])}
TWO_MARKS = processors.TemplateProcessing("a b $A", special_tokens=[("a", 1), ("b", 2)])
UNWRITABLE = [
    ("splits text unlike", lambda: byte_level(pre_tokenizer=split_by())),
    (
        "splits text unlike",
        lambda: byte_level(pre_tokenizer=split_by(SPLITS["llama3"].replace("1,3", "1,4"))),
    ),
    ("splits text unlike", lambda: byte_level(pre_tokenizer=split_by(SPLITS["tekken"]))),
    ("changes the text", lambda: byte_level(pre_tokenizer=pre.ByteLevel(add_prefix_space=True))),
    ("changes the text", lambda: byte_level(normalizer=normalizers.Lowercase())),
    ("changes the text", lambda: byte_level(normalizer=normalizers.NFKC())),
    ("changes the text", lambda: byte_level(normalizer=normalizers.Strip())),
    ("not byte-level", lambda: byte_level(pre_tokenizer=pre.Whitespace())),
    ("end_of_word_suffix", lambda: byte_level(end_of_word_suffix="</w>")),
    ("more than one token", lambda: changed(byte_level(), post_processor=TWO_MARKS)),
    ("strips spaces", lambda: with_token(AddedToken("<mask>", lstrip=True))),
    ("neither", lambda: from_model(models.WordLevel({"a": 0}, "a"))),
    ("some bytes", lambda: from_model(models.BPE({"a": 0}, [], unk_token="a"), pre_tokenizer=split_by())),
    (
        "ignore_merges",
        lambda: from_model(models.BPE(LETTERS, [], ignore_merges=True), pre_tokenizer=PUBLISHED["qwen2"]()),
    ),
    ("changes the text", lambda: changed(sentencepiece(), normalizer=normalizers.NFKC())),
    ("as one token", lambda: changed(sentencepiece(), pre_tokenizer=pre.Metaspace(split=True))),
    ("two halves of '▁▁'", lambda: sentencepiece(drop_merges_of="▁▁")),
]


@pytest.mark.parametrize(("message", "make"), UNWRITABLE)
def test_what_llama_cpp_would_tokenise_otherwise_is_refused(message, make):
    with pytest.raises(ValueError, match=f"llama.cpp cannot run .*{message}"):
        metadata_of(make(), 2000, None)


def test_nfc_is_allowed_and_too_few_embeddings_are_not():
    tokenizer = byte_level("qwen2", normalizer=normalizers.NFC())
    assert metadata_of(tokenizer, len(tokenizer), None)["tokenizer.ggml.pre"] == "qwen2"
    with pytest.raises(ValueError, match="has only 703 embeddings"):
        metadata_of(tokenizer, 703, None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "none"}, "holds none"),
        ({"model": "bert"}, "kind 'bert'"),
        ({"model": "llama"}, "<0x00>"),
        ({"pre": "kimi-k2"}, "'kimi-k2', and Turnout knows"),
        ({"tokens": []}, "tokens is damaged"),
        ({"tokens": [1, 2]}, "tokens is damaged"),
        ({"tokens": ["a", "a"]}, "twice"),
        ({"tokens": ["a", "\udcc3"]}, "not UTF-8"),
        ({"token_type": [1]}, "fewer types"),
        ({"merges": "a b"}, "merges is damaged"),
        ({"bos_token_id": -1}, "bos_token_id is damaged"),
    ],
)
def test_a_damaged_vocabulary_gets_one_line(tmp_path, changes, message):
    with pytest.raises(ValueError, match=f"^cannot read the tokenizer of .*vocabulary.gguf: .*{message}.*$"):
        tokenizer_from(saved(tmp_path, byte_tokenizer(), **changes))


def test_old_files_are_read_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="names no pre-tokenizer"):
        tokenizer_from(saved(tmp_path, byte_level(), pre=""))
    original, lines = original_and_texts("sentencepiece")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read = tokenizer_from(saved(tmp_path, original, scores=[-1000.0] * (len(original) + 3)))
    assert ["no scores" in str(warning.message) for warning in caught] == [True]
    assert ids(read, lines) == ids(original, lines)


CHAT = [{"role": "user", "content": "hi"}]


def test_chat_templates_keep_their_names(tmp_path):
    tokenizer = byte_level()
    tokenizer.chat_template = {"default": "{{ bos_token }}{{ messages[0].content }}", "tool_use": "tools"}
    file = saved(tmp_path, tokenizer)
    assert file.metadata["tokenizer.chat_templates"] == ["tool_use"]
    assert tokenizer_from(file).chat_template == tokenizer.chat_template
    assert tokenizer_from(file).apply_chat_template(CHAT, tokenize=False) == f"{SPECIAL[0]}hi"
    file.metadata["tokenizer.chat_template.../../out"] = "text"
    tokenizer_from(file).save_pretrained(tmp_path / "folder")
    assert {path.parent.name for path in tmp_path.rglob("*.jinja")} == {"folder", "additional_chat_templates"}


@pytest.mark.parametrize(
    "template",
    ["{{ cycler.__init__.__globals__.os.getcwd() }}", "{{ ''.__class__.__mro__ }}", "{{ messages.pop() }}"],
)
def test_a_chat_template_runs_sandboxed(tmp_path, template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(SecurityError):
        tokenizer_from(saved(tmp_path, tokenizer)).apply_chat_template(CHAT, tokenize=False)
