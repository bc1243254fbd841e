"""The GGUF container, against the `gguf` package's reader and writer."""

import os
import random
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFValueType as Type

from tests.gguf import llama_cpp
from turnout.gguf.container import GGUFFile, Planned, Value, size_of, write

EXAMPLES = int(os.environ.get("TURNOUT_FUZZ_EXAMPLES", 300))
VALUES = {
    "general.architecture": Value("llama", Type.STRING),
    **{f"lowest.{bits}": Value(-(2 ** (bits - 1)), Type[f"INT{bits}"]) for bits in (8, 16, 32, 64)},
    **{f"highest.{bits}": Value(2**bits - 1, Type[f"UINT{bits}"]) for bits in (8, 16, 32, 64)},
    "half": Value(0.5, Type.FLOAT32),
    "tenth": Value(0.1, Type.FLOAT64),
    "flags": Value([True, False], Type.ARRAY, Type.BOOL),
    "one": Value([7], Type.ARRAY, Type.UINT16),
    "words": Value(["café", "", "中文"], Type.ARRAY, Type.STRING),
}
TENSORS = {  # the type, the shape, and the bytes of a row
    "norm": ("F32", (5,), 20),
    "experts": ("Q4_K", (3, 2, 512), 288),
    "odd": ("MXFP4", (3, 32), 17),
    "brain": ("BF16", (2, 1, 2, 3), 6),
    "rare": ("IQ2_XXS", (2, 256), 66),
}
BYTES = {
    name: np.random.default_rng(row).integers(256, size=(*shape[:-1], row), dtype=np.uint8)
    for name, (_, shape, row) in TENSORS.items()
}


def by_gguf(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "", **options)
    for key, value in VALUES.items():
        writer.add_key_value(key, *value)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, (kind, _, _) in TENSORS.items():
        writer.add_tensor(name, BYTES[name], raw_dtype=Kind[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_is_sample(file):
    assert {key: value for key, value in file.values().items() if key != "general.alignment"} == VALUES
    assert list(file.tensors) == list(TENSORS)
    for name, tensor in file.tensors.items():
        assert tensor[:2] == TENSORS[name][:2]
        np.testing.assert_array_equal(tensor.data.numpy(), BYTES[name], strict=True)


def refusal(path):
    with pytest.raises((ValueError, OSError)) as caught:
        GGUFFile.open(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def sample(tmp_path):
    return by_gguf(tmp_path / "sample.gguf")


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_files_are_read_and_written_as_the_gguf_package_does(tmp_path, alignment):
    theirs = by_gguf(tmp_path / "theirs.gguf", alignment)
    file = GGUFFile.open(theirs)
    assert_is_sample(file)
    planned = [
        Planned(name, *t[:2], lambda t=t: t.data.flatten().split(7)) for name, t in file.tensors.items()
    ]
    write(tmp_path / "ours.gguf", file.values(), planned)
    assert (tmp_path / "ours.gguf").read_bytes() == theirs.read_bytes()
    assert size_of(file.values(), [t._replace(produce=None) for t in planned]) == theirs.stat().st_size


def test_plain_values_and_any_tensor_can_be_written(tmp_path):
    weights = torch.arange(24.0).view(4, 6).requires_grad_()
    pieces = [weights.T[:2], weights.T[2:2], weights.T[2, :1], weights.T[2, 1:], weights.T[3:]]
    plain = {"count": 3, "below": -1, "large": 2**40, "share": 0.25, "flag": True, "ids": (1, 2), "none": []}
    write(tmp_path / "a.gguf", plain, [Planned("w", "F32", (6, 4), lambda: pieces)])
    reader = gguf.GGUFReader(tmp_path / "a.gguf")
    fields = {key: field for key, field in reader.fields.items() if key in plain}
    assert [field.contents() for field in fields.values()] == [3, -1, 2**40, 0.25, True, [1, 2]]
    assert " ".join(f.types[-1].name for f in fields.values()) == "UINT32 INT32 UINT64 FLOAT32 BOOL INT32"
    assert reader.tensors[0].data.tolist() == weights.T.tolist()


def test_text_that_is_not_utf8_is_written_back(sample, tmp_path):
    sample.write_bytes(sample.read_bytes().replace("café".encode(), b"caf\xc3("))
    write(tmp_path / "copy.gguf", GGUFFile.open(sample).values(), [])
    assert b"caf\xc3(" in (tmp_path / "copy.gguf").read_bytes()


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (Planned("w", "F32", (3,), lambda: [torch.ones(2)]), "came to 8 bytes"),
        (Planned("w", "Q4_K", (2, 128), list), "blocks of 256"),
        (Planned("w" * 64, "F32", (1,), list), "at most 63 bytes"),
    ],
)
def test_what_llama_cpp_could_not_read_is_not_written(tmp_path, tensor, message):
    with pytest.raises(ValueError, match=message):
        write(tmp_path / "a.gguf", {}, [tensor])


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_file_opens_by_any_part(tmp_path, small_first_shard):
    by_gguf(tmp_path / "my.model.gguf", split_max_tensors=2, small_first_shard=small_first_shard)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3 + small_first_shard
    for part in parts:
        assert_is_sample(file := GGUFFile.open(part))
        assert file.paths == parts
    assert "must keep their names" in refusal(parts[1].rename(tmp_path / "renamed.gguf"))
    assert f"download {parts[1].name} " in refusal(parts[0])
    parts[1].write_bytes(parts[2].read_bytes())
    assert "not the parts of one" in refusal(parts[0])


@pytest.mark.slow
def test_llama_cpp_splits_and_merges(sample, tmp_path):
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 3, sample, tmp_path / "part")
    assert_is_sample(GGUFFile.open(tmp_path / "part-00002-of-00002.gguf"))
    llama_cpp.run("llama-gguf-split", "--merge", tmp_path / "part-00001-of-00002.gguf", tmp_path / "all.gguf")
    assert_is_sample(GGUFFile.open(tmp_path / "all.gguf"))


def test_changing_a_tensor_leaves_a_read_only_file_alone(sample):
    sample.chmod(0o444)
    data = GGUFFile.open(sample).tensors["experts"].data
    assert data.zero_().untyped_storage().nbytes() == BYTES["experts"].nbytes
    assert_is_sample(GGUFFile.open(sample))


def string(text):
    return struct.pack("<Q", len(text)) + text


def header(*entries, tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + b"".join(entries)


def entry(name, *shape, kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def sparse(path, start, size):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_a_file_larger_than_memory_is_mapped(tmp_path):
    path = sparse(tmp_path / "large.gguf", header(entry(b"w", 2**10, 2**28), tensors=1), 2**40 + 96)
    data = GGUFFile.open(path).tensors["w"].data
    assert (data.shape, data[-1, -1]) == ((2**28, 2**12), 0)
    if Path("/proc/sys/vm/overcommit_memory").read_text() != "2\n":
        assert data[-1].add_(1).all()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_a_limit_on_writable_memory_does_not_stop_the_mapping(tmp_path):
    path = sparse(tmp_path / "large.gguf", header(entry(b"w", 2**34), tensors=1), 2**36 + 64)
    program = (
        "import resource, sys; from turnout.gguf.container import GGUFFile;"
        "resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32));"
        "print(int(GGUFFile.open(sys.argv[1]).tensors['w'].data[-1]))"
    )
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("0\n", "")


ALIGNMENT = string(b"general.alignment")
REFUSED = [
    ("Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n"),
    ("not a GGUF file: it starts with b'<!DOCTYPE html>", b"<!DOCTYPE html>\n<html>"),
    ("not a GGUF file", bytes(8)),
    ("in GGML", b"tjgg\3\0\0\0"),
    ("big-endian", b"GGUF\0\0\0\3"),
    ("version 1", b"GGUF\1\0\0\0"),
    ("version 4", b"GGUF\4\0\0\0"),
    ("claims 1,000,000,000 tensors", header(tensors=10**9)),
    ("and 1,000,000,000 keys", header(keys=10**9)),
    ("name of 0 characters", header(keys=1000)),
    ("header claims more", header(struct.pack("<Q", 10**9), keys=1)),
    ("header claims more", header(string(b"k"), struct.pack("<IQ", Type.STRING, 2**64 - 1), keys=1)),
    ("claims 100,000,000 values", header(string(b"k"), struct.pack("<IIQ", 9, Type.UINT8, 10**8), keys=1)),
    ("claims 100,000,000 values", header(string(b"k"), struct.pack("<IIQ", 9, Type.STRING, 10**8), keys=1)),
    ("unknown type 9", header(string(b"k"), struct.pack("<IIQ", 9, 9, 1), keys=1)),
    ("power of 2", header(ALIGNMENT, struct.pack("<II", Type.UINT32, 0), keys=1)),
    ("power of 2", header(ALIGNMENT, struct.pack("<If", Type.FLOAT32, 32), keys=1)),
    ("split.count", header(string(b"split.count"), struct.pack("<II", Type.UINT32, 10**9), keys=1)),
    ("'w' twice", header(entry(b"w", 8), entry(b"w", 8, offset=32), tensors=2)),
    ("overlaps", header(entry(b"v", 9), entry(b"w", 8, offset=32), tensors=2)),
    ("not aligned", header(entry(b"w", 8, offset=4), tensors=1)),
    ("5 axes", header(entry(b"w", 1, 1, 1, 1, 1), tensors=1)),
    ("unknown type 31", header(entry(b"w", 32, kind=31), tensors=1)),
    ("shape [33] in Q8_0", header(entry(b"w", 33, kind=Kind.Q8_0), tensors=1)),
    ("claims the shape", header(entry(b"w", 2**32, 2**32), tensors=1)),
    ("claims the shape", header(entry(b"w", 0, 2**63), tensors=1)),
    ("truncated", header(entry(b"w", 2**40), tensors=1)),
]


@pytest.mark.parametrize(("message", "start"), REFUSED, ids=[message for message, _ in REFUSED])
def test_a_wrong_file_gets_one_line_in_little_memory(tmp_path, message, start):
    path = sparse(tmp_path / "wrong.gguf", start, 2**31)  # large enough to hold what it claims
    tracemalloc.start()
    try:
        said, peak = refusal(path), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert said.startswith(str(path))
    assert message in said
    assert peak < 2**20


def test_a_folder_or_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.gguf")
    assert "regular file" in refusal(tmp_path / "pipe.gguf")
    assert "regular file" in refusal(tmp_path)


def test_every_truncation_is_refused(sample):
    last = gguf.GGUFReader(sample).tensors[-1]
    for size in reversed(range(last.data_offset + last.n_bytes)):
        os.truncate(sample, size)
        assert "is truncated" in refusal(sample)


def test_a_damaged_header_is_refused_or_read_as_the_gguf_package_reads_it(sample):
    whole, end = sample.read_bytes(), gguf.GGUFReader(sample).data_offset
    draw, refused = random.Random(0), 0
    for _ in range(EXAMPLES):
        damaged, place = bytearray(whole), draw.randrange(end)
        noise = draw.choice([draw.randbytes(1), draw.randbytes(4), b"\xff" * 8, b"\0", b"\1"])
        damaged[place : place + draw.choice([len(noise)] * 4 + [0])] = noise
        sample.write_bytes(damaged)
        try:
            tensors = GGUFFile.open(sample).tensors
        except ValueError:
            assert refusal(sample).startswith(str(sample))
            refused += 1
            continue
        if all(tensor.data.numel() for tensor in tensors.values()) and "".join(tensors).isascii():
            try:
                expected = {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(sample).tensors}
            except UnicodeDecodeError:  # of a key
                continue
            assert {name: tensor.data.numpy().tobytes() for name, tensor in tensors.items()} == expected
    assert 0.3 * EXAMPLES < refused < 0.9 * EXAMPLES
