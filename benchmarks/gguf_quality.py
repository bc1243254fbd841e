"""Granite as a GGUF file from `turnout compress`, beside llama-quantize's of the same size.

python -m benchmarks.gguf_quality PROSE BF16.gguf LLAMA_CPP_BIN

Both sides calibrate on the start of a text. llama-perplexity measures their KL from BF16.gguf, which
llama.cpp's converter wrote, on its last 40,000 characters. Steps whose files exist are skipped.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import turnout
from benchmarks.granite import GRANITE
from benchmarks.protocol import CONTEXT, HELD_OUT_CHARACTERS
from turnout.data.text import find_domains

MIXES, HELD_OUT_WINDOWS = ("Q4_K_M", "Q3_K_M"), 8


def logged(log: Path, *command: object) -> str:
    """Run a command unless its log exists. The log ends with the seconds that it took."""
    if not log.exists():
        start = time.perf_counter()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(list(map(str, command)), check=True, errors="replace", **pipes)
        log.write_text(f"{done.stdout}\n{time.perf_counter() - start:.0f} s", encoding="utf-8")
    return log.read_text(encoding="utf-8", errors="replace")


@torch.no_grad()
def perplexity(model: Path, base: Path) -> float:
    """Measure as llama-perplexity does: on the tokens in its file, and on each window's second half."""
    context, _, windows = np.fromfile(base, np.int32, 3, offset=8)
    tokens = torch.from_numpy(np.fromfile(base, np.int32, context * windows, offset=20)).long()
    loaded, half = turnout.load(model), context // 2
    rows = tokens.view(windows, -1)
    losses = [F.cross_entropy(loaded(row[None]).logits[0, half:-1], row[half + 1 :]) for row in rows]
    return float(torch.stack(losses).mean().exp())


def compare(name: str, text: str, options: argparse.Namespace) -> None:
    store, parent = options.store, options.bf16
    start, end, imatrix, base = (store / f"{name}.{kind}" for kind in ("start", "end", "imatrix.gguf", "kld"))
    start.write_text(text[:-HELD_OUT_CHARACTERS], encoding="utf-8")
    end.write_text(text[-HELD_OUT_CHARACTERS:], encoding="utf-8")

    def llama(program: str, log: str, *flags: object) -> str:
        return logged(store / f"{log}.log", options.bin / f"llama-{program}", *flags)

    usual = ("-c", CONTEXT, "-t", options.threads)
    chunks = ("--chunks", options.max_tokens // CONTEXT)
    llama("imatrix", imatrix.stem, "-m", parent, "-f", start, "-o", imatrix, "--no-ppl", *chunks, *usual)
    reference = ("--kl-divergence-base", base, *usual)
    llama("perplexity", base.name, "-m", parent, "-f", end, "--chunks", HELD_OUT_WINDOWS, *reference)
    for mix in MIXES:
        theirs, ours = (store / f"{name}.{mix}.{maker}.gguf" for maker in ("llama", "turnout"))
        llama("quantize", theirs.stem, "--imatrix", imatrix, parent, theirs, mix, options.threads)
        sizes = (
            "--budget",
            theirs.stat().st_size,
            "--max-tokens",
            options.max_tokens,
            "--eval-tokens",
            CONTEXT,
        )
        command = (sys.executable, "-m", "turnout", "compress", GRANITE, start, *sizes, "--out", ours)
        logged(store / f"{ours.stem}.log", *command)
        for file in (theirs, ours):
            measured = llama("perplexity", f"{file.stem}.kl", "-m", file, "--kl-divergence", *reference)
            row = [file.stem, f"{file.stat().st_size / 1e6:.1f} MB"]
            row += ["KL {} ± {}".format(*re.findall(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", measured)[0])]
            if options.agreement:
                in_llama_cpp = re.findall(r"Mean PPL\(Q\)\s+:\s+(\S+)", measured)[0]
                row += [f"perplexity {in_llama_cpp}, and in Turnout {perplexity(file, base):.4f}"]
            if options.speed:
                flags = ("-m", file, "-p", 0, "-n", 64, "-r", 3, "-t", options.threads, "-o", "jsonl")
                line = re.findall(r"^\{.*", llama("bench", f"{file.stem}.bench", *flags), re.MULTILINE)[0]
                row += [f"{json.loads(line)['avg_ts']:.1f} tokens/s"]
            print(*row, sep="  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", type=Path, help="the second text is Python's standard library")
    parser.add_argument("bf16", type=Path)
    parser.add_argument("bin", type=Path, help="the folder of a native build's programs")
    parser.add_argument("--text", action="append", choices=["prose", "code"], help="by default both")
    parser.add_argument("--max-tokens", type=int, default=8192, help="for calibration and for the imatrix")
    parser.add_argument("--threads", type=int, default=2, help="llama.cpp's")
    parser.add_argument("--agreement", action="store_true", help="also run the files in Turnout")
    parser.add_argument("--speed", action="store_true", help="also time llama.cpp's decoding")
    parser.add_argument("--store", type=Path, default=Path("runs/gguf"))
    options = parser.parse_args()
    options.store.mkdir(parents=True, exist_ok=True)
    code = "".join("".join(document) for document in find_domains([])[1].documents())
    texts = {"prose": options.prose.read_text(encoding="utf-8"), "code": code}
    for name in options.text or texts:
        compare(name, texts[name], options)


if __name__ == "__main__":
    main()
