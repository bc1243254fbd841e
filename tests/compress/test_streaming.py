"""`turnout compress` holds one layer at a time, so its anonymous memory does not grow with depth."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hf.families import saved_model
from tests.runs import turnout

LAYER_BYTES = 8 * 3 * 512 * 512 * 4
LONG = pytest.mark.exhaustive


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("suffix", "request_"),
    [
        ("", "--keep-experts 0.75 --keep-width 0.75"),
        pytest.param("", "--budget 24% --bits 8 --dense-bits 8", marks=LONG),
        pytest.param(".gguf", "--keep-experts 0.75", marks=LONG),
        pytest.param(".gguf", "--bits 4", marks=LONG),
    ],
)
def test_fourteen_more_layers_take_less_memory_than_three_have(suffix, request_, workspace):
    lines = []
    for depth in (2, 16):
        sizes = {"hidden_size": 512, "intermediate_size": 512, "num_local_experts": 8}
        saved_model(f"in{depth}", num_hidden_layers=depth, **sizes)
        assert not suffix or turnout("export", f"in{depth}", "--out", f"in{depth}.gguf") == 0
        text = "prose.txt --max-tokens 64 --eval-tokens 16 --context 32 --device cpu"
        lines.append(f"compress in{depth}{suffix} {text} {request_} --out out{depth}{suffix}")
    command = [sys.executable, "-P", Path(__file__).with_name("peaks.py"), *lines]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    shallow, deep = json.loads(done.stdout.splitlines()[-1])
    print(f"peaks of {shallow:,} and {deep:,} bytes")
    # Within a step, what glibc holds back varies by a layer or so.
    assert deep - shallow < 3 * LAYER_BYTES
