"""The real llama.cpp, as the tests' oracle. `make llama.cpp` installs it.

Without it these functions skip their test, or fail it where CI is set. Mark their tests as slow.
"""

import atexit
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parents[2] / ".venv" / "llama.cpp"


def installed(name: str) -> Path:
    """Find a file of the installation, such as bin/llama-quantize or source/models."""
    if not (FOLDER / name).exists():
        reason = f"llama.cpp's {name} is not installed: run `make llama.cpp`, which needs micromamba"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return FOLDER / name


def run(program: str, *arguments: object, given: bytes = b"") -> bytes:
    """Run a program of llama.cpp, and return its standard output."""
    command = [installed(f"bin/{program}"), *map(str, arguments)]
    done = subprocess.run(command, input=given, capture_output=True, timeout=600)
    assert done.returncode == 0, f"{program} failed:\n{done.stderr.decode(errors='replace')[-3000:]}"
    return done.stdout


def convert(folder: Path, out: Path, *flags: str, pre_tokenizer: str = "gpt-2") -> Path:
    """Run convert_hf_to_gguf.py. `pre_tokenizer` is written for a tokenizer that it does not know."""
    worker = _converter()
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        arguments = [str(Path(folder).absolute()), "--outfile", str(Path(out).absolute()), *flags]
        print(json.dumps([log.name, arguments, pre_tokenizer]), file=worker.stdin, flush=True)
        assert worker.stdout.readline() == "0\n", f"the converter failed:\n{log.read()[-3000:]}"
    return out


@cache
def _converter() -> subprocess.Popen:
    paths = [installed(name) for name in ("source", "source/gguf-py", "python")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", Path(__file__).with_name("converter.py")]
    pipe = subprocess.PIPE
    worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
    atexit.register(worker.communicate)  # it ends with its input
    return worker


def quantize(gguf: Path, out: Path, type: str, *flags: str) -> Path:
    """Run llama-quantize, with a type such as Q4_K_M."""
    run("llama-quantize", *flags, gguf, out, type, 1)
    return out


def tokenize(gguf: Path, text: str, *, add_special: bool = True) -> list[int]:
    """Tokenise as llama-tokenize does, with special tokens parsed. `add_special` adds the file's BOS."""
    return tokenize_each(gguf, [text], add_special=add_special)[0]


def tokenize_each(gguf: Path, texts: Sequence[str], *, add_special: bool = True) -> list[list[int]]:
    given = "".join(f"{text}\0" for text in texts).encode()
    lines = run("llama-probe", gguf, "tokenize", int(add_special), given=given).splitlines()
    return [[int(token) for token in line.split()] for line in lines]


def logits(gguf: Path, tokens: Sequence[int] | torch.Tensor, *, adapter: Path | None = None) -> torch.Tensor:
    """Compute [tokens, vocabulary] logits of one sequence, with a float32 KV cache."""
    ids = torch.as_tensor(tokens).flatten().tolist()
    given = " ".join(map(str, ids)).encode()
    output = run("llama-probe", gguf, "logits", *([adapter] if adapter else []), given=given)
    return torch.frombuffer(bytearray(output), dtype=torch.float32).view(len(ids), -1)
