"""The peak anonymous memory of commands on a random model of Qwen3-30B-A3B's shape. It needs Linux.

python -m benchmarks.large_model gguf FOLDER       # an 18 GB file, and 20 GB more while it is pruned
python -m benchmarks.large_model finetune FOLDER   # a few steps of LoRA on that file
python -m benchmarks.large_model bf16 FOLDER --layers 4
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, Qwen3MoeConfig

from benchmarks.granite import GRANITE
from turnout.compress.gptq import rounded_to_gguf
from turnout.formats import from_gguf
from turnout.gguf.saving import planned
from turnout.hf.experts import set_projections
from turnout.loading import open_model
from turnout.model.tensors import put, saved_tensors
from turnout.saved.models import Loading
from turnout.surgery.experts import expert_layers

EXPERTS, D_MODEL, D_HIDDEN, DEVIATION = 128, 2048, 768, 0.02
SHAPE = {
    "hidden_size": D_MODEL, "num_experts": EXPERTS, "moe_intermediate_size": D_HIDDEN,
    "num_experts_per_tok": 8, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
    "vocab_size": 151_936, "norm_topk_prob": True, "architectures": ["Qwen3MoeForCausalLM"],
    "dtype": "bfloat16",
}  # fmt: skip
_DISTINCT_ROWS = 4096  # matrices draw their rows from so many, which is far quicker
# Random attention adds much the same vector to all tokens. Small embeddings would then route alike.
_EMBEDDING_DEVIATION = 4.0


def random_rows(
    shape: tuple[int, ...], format: str | None = None, deviation: float = DEVIATION
) -> torch.Tensor:
    rows = deviation * torch.randn(1, _DISTINCT_ROWS, shape[-1])
    rows = rounded_to_gguf(rows, None, format)[0] if format else rows[0].bfloat16()
    drawn = rows[torch.randint(_DISTINCT_ROWS, shape[:-1])]
    return from_gguf(drawn, format, dtype=torch.bfloat16) if format else drawn


def without_weights(folder: Path, layers: int):
    Qwen3MoeConfig(num_hidden_layers=layers, **SHAPE).save_pretrained(folder)
    AutoTokenizer.from_pretrained(GRANITE).save_pretrained(folder)
    return open_model(str(folder), Loading("cpu"))


def write_gguf(folder: Path, layers: int, path: Path) -> None:
    model, by_shape = (source := without_weights(folder, layers)).meta_model(), {}
    shapes = [(EXPERTS, D_HIDDEN, D_MODEL)] * 2 + [(EXPERTS, D_MODEL, D_HIDDEN)]
    projections = [random_rows(shape, "Q4_K") for shape in shapes]
    for layer in expert_layers(model):
        set_projections(layer.bank.module, *projections)
    for names, tensor in saved_tensors(model):
        if tensor.is_meta and (tensor.dim() == 1 or names[0].endswith("mlp.gate.weight")):
            put(model, names, torch.ones(tensor.shape) if tensor.dim() == 1 else random_rows(tensor.shape))
        elif names[0].endswith("embed_tokens.weight"):
            put(model, names, random_rows(tensor.shape, "Q6_K", _EMBEDDING_DEVIATION))
        elif tensor.is_meta:
            if tensor.shape not in by_shape:
                by_shape[tensor.shape] = random_rows(tensor.shape, "Q6_K")
            put(model, names, by_shape[tensor.shape].detach())
    planned(source, model).write(path)


def write_bf16_gguf(folder: Path, layers: int, path: Path) -> None:
    """Write a file for llama-quantize to start from, whose routers spread tokens over all the experts."""
    model, by_shape = (source := without_weights(folder, layers)).meta_model(), {}
    for names, tensor in saved_tensors(model):
        if not tensor.is_meta:
            continue
        if tensor.dim() == 1:
            weights = torch.ones(tensor.shape)
        elif names[0].endswith("mlp.gate.weight"):
            weights = DEVIATION * torch.randn(tensor.shape)
        elif names[0].endswith("embed_tokens.weight"):
            weights = random_rows(tensor.shape, deviation=_EMBEDDING_DEVIATION)
        else:
            if tensor.shape not in by_shape:
                by_shape[tensor.shape] = random_rows(tensor.shape)
            weights = by_shape[tensor.shape].detach()
        put(model, names, weights)
    planned(source, model).write(path)


def write_folder(folder: Path, layers: int) -> None:
    """Write a tensor for each expert, as the published checkpoint has."""
    tensors = {}
    shapes = {"gate": (D_HIDDEN, D_MODEL), "up": (D_HIDDEN, D_MODEL), "down": (D_MODEL, D_HIDDEN)}
    for name, tensor in without_weights(folder, layers).meta_model().state_dict().items():
        if ".experts." not in name:
            tensors[name] = (
                torch.ones(tensor.shape).bfloat16() if tensor.dim() == 1 else random_rows(tensor.shape)
            )
    for layer in range(layers):
        for name, shape in shapes.items():
            for expert, matrix in enumerate(random_rows((EXPERTS, *shape))):
                tensors[f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight"] = matrix.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def measure(*arguments: object) -> None:
    command, start, peak = list(map(str, arguments)), time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", "turnout", *command], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            found = re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max([peak, *map(int, found)])
            time.sleep(0.02)
    seconds = time.perf_counter() - start
    print(
        f"{' '.join(command)}: status {process.returncode}, {peak * 1024 / 1e9:.2f} GB, {seconds:.0f} s",
        flush=True,
    )


def finetune(parent: Path, out: Path) -> None:
    (text := out.with_suffix(".txt")).write_text("\n".join(topics.values()), encoding="utf-8")
    measure("finetune", parent, text, "--out", out, "--steps", 4, "--eval-tokens", 512)
    rows = map(json.loads, (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    print("tokens/s in each step:", *(f"{row['tokens_per_second']:.1f}" for row in rows if row["step"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["gguf", "finetune", "bf16"])
    parser.add_argument("folder", type=Path, help="a new one, for the model and the results")
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--search", action="store_true", help="for bf16: search and round with GPTQ")
    options = parser.parse_args()
    torch.manual_seed(0)
    folder, tokens = options.folder, ("--max-tokens", options.max_tokens)
    compress = (*tokens, "--eval-tokens", 256, "--out", folder / "small.gguf")
    if options.kind == "bf16":
        write_folder(parent := folder / "parent", options.layers)
        request = ("--budget", "30%") if options.search else ("--keep-experts", 0.5, "--bits", 8)
        measure("compress", parent, *request, *compress)
        return
    write_gguf(folder / "parent", options.layers, parent := folder / "parent.gguf")
    print(f"{parent.stat().st_size / 1e9:.1f} GB", flush=True)
    if options.kind == "finetune":
        finetune(parent, folder / "tuned")
    else:
        measure("audit", parent, *tokens)
        measure("compress", parent, "--keep-experts", 0.5, *compress)


if __name__ == "__main__":
    main()
