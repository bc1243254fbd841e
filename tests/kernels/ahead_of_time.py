"""Compile for a GPU that is not there, and print what came out: `python -m tests.kernels.ahead_of_time 90`.

The back end's own host code runs on meta tensors of real sizes, so each kernel is specialised as on a GPU,
and any attempt to read a value fails. It needs a process of its own, without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from turnout.formats.layouts import LAYOUTS
from turnout.formats.quantized import QuantizedTensor
from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.gpu import calls

compiled = {}


def pretend_to_have(capability):
    def time_nothing(call, quantiles):
        call()
        return [1.0] * len(quantiles)

    def compile_only(kernel, *arguments, warmup, **options):
        result = run(kernel, *arguments, warmup=True, **options)
        compiled[result.hash] = (result, options)

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_benchmarker=lambda: time_nothing,
        )
    )
    run, triton.JITFunction.run = triton.JITFunction.run, compile_only


def step(tokens, d, h, n, k, dtype=torch.bfloat16, activation="swiglu", biases=False, training=True):
    def new(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    width = ACTIVATIONS[activation].width(h)
    x, routes = new(tokens, d), (new(tokens, k, dtype=torch.int64), new(tokens, k, dtype=torch.float32))
    bank = (new(n, width, d), new(n, d, h), *((new(n, width), new(n, d)) if biases else (None, None)))
    preactivations = new(tokens * k, width) if training else None
    calls.forward(x, *routes, *bank, activation, preactivations)
    if training:
        calls.backward(x, preactivations, x, *routes, *bank, activation, [True] * 6)


def packed_gemm(tokens, format, dtype=torch.bfloat16, transposed=False, height=768, width=2048):
    packed = torch.empty(128, height, LAYOUTS[format].row_bytes(width), dtype=torch.uint8, device="meta")
    scales = torch.empty(128, height // 128, width // 128, device="meta") if format == "fp8" else None
    block_shape = (0, 0) if scales is None else (128, 128)
    weights = QuantizedTensor(packed, format, width, dtype, transposed, "exact", block_shape, scales)
    rows = torch.empty(tokens * 8, weights.shape[2], dtype=dtype, device="meta")
    calls.linear(rows, weights, None, torch.empty(128, dtype=torch.int32, device="meta"))


def describe(kernel, options):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "--dump-resource-usage", file.name], text=True)
    ptx, shape = kernel.asm["ptx"], ("ROWS", "COLUMNS", "DEPTH", "num_warps", "num_stages", "maxnreg")
    return {
        "name": kernel.name,
        "blocks": [options.get(name) for name in shape] if "DEPTH" in options else None,
        "dtypes": sorted(set(re.findall(r"ptr<(b?f\d+)>", kernel.asm["ttir"]))),
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "has": [word for word in ("wgmma", "mma.sync", "cp.async", "atom.", "assertfail") if word in ptx],
    }


def main(capability):
    pretend_to_have(capability)
    for dtype in (torch.bfloat16, torch.float32):
        for tokens in (16, 1024, 24576):
            step(tokens, 1536, 256, 128, 8, dtype)
    at_real_sizes = set(compiled)

    # None of these may need another kernel.
    for tokens, d, h in ((1, 1536, 256), (61, 1536, 256), (24571, 1536, 256), (32768, 4096, 512)):
        step(tokens, d, h, 128, 8)
    step(24640, 1536, 256, 1, 8)
    recompiled = len(compiled) - len(at_real_sizes)

    for activation in ACTIVATIONS:
        step(3, 33, 7, 5, 2, torch.float16, activation, biases=True)
    step(3, 1, 1, 1, 1, training=False)
    step(3, 1, 1, 1, 1, activation="relu", biases=True)
    for tokens in (16, 1024, 24576):
        packed_gemm(tokens, "Q4_K", transposed=tokens == 1024)
    packed_gemm(16, "Q4_K", torch.float32)
    for format in LAYOUTS:
        packed_gemm(24576, format, transposed=format == "fp8", height=128, width=256)
    kernels = [describe(*one) | {"real_sizes": key in at_real_sizes} for key, one in compiled.items()]
    print(json.dumps({"kernels": kernels, "recompiled": recompiled}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
