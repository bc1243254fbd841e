"""Reading llama.cpp's importance matrix as a router log: it counts the tokens that each expert saw."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from turnout.audit.logs.log import Block

_COUNTS = re.compile(r"blk\.(\d{1,9})\.(\w+)\.weight\.counts")
_EXPERTS = ("ffn_down_exps", "ffn_up_exps", "ffn_gate_exps", "ffn_gate_up_exps")
_EVERY_TOKEN = ("ffn_gate_inp", "attn_output", "attn_q", "attn_qkv")  # the first is the router
_ROUNDING = 1e-6  # the counts are float32


def is_imatrix(path: Path) -> bool:
    """Whether a log is to be read as an imatrix. Published ones also end in .dat, .imatrix or .gguf_file."""
    is_named_so = path.name.lower().endswith((".gguf", ".imatrix", "imatrix.dat"))
    return is_named_so or (path.is_file() and _starts_as_gguf(path))


def read_imatrix(path: Path, top_k: int | None) -> tuple[list[Block], int]:
    """Return each MoE layer's counts, and top-k: the experts' counts over the router's, or else as given."""
    layers = _counts_by_layer(path)
    blocks, ratios = [], []
    for number, tensors in sorted(layers.items()):
        counts = next((tensors[name] for name in _EXPERTS if name in tensors), np.zeros(0))
        tokens = next((tensors[name][0] for name in _EVERY_TOKEN if name in tensors), 0)
        if len(counts) > 1 and counts.any():  # an MTP layer may be listed, and not have run
            blocks.append(Block(f"blk.{number}", counts[None], f"blk.{number}".format, {}, "counts"))
            ratios += [counts.sum() / tokens] if tokens > 0 else []
    # Converting the old format gives every expert the same, made-up count.
    if not blocks or all(
        ratio == block.rows.size for ratio, block in zip(ratios or [0], blocks, strict=False)
    ):
        raise ValueError(
            f"{path} holds no counts of experts: its model is dense, or it comes from a .dat file"
        )
    shown = round(ratios[0]) if ratios and np.isfinite(ratios[0]) else 0
    if not shown or not np.allclose(ratios, shown, rtol=_ROUNDING, atol=0):
        if top_k is None:
            raise ValueError(f"{path} does not show how many experts each token takes: pass --top-k")
        return blocks, top_k
    if top_k not in (None, shown):
        raise ValueError(f"--top-k is {top_k}, but in {path} each token takes {shown} experts: leave it out")
    return blocks, shown


def _counts_by_layer(path: Path) -> dict[int, dict[str, NDArray[np.float64]]]:
    from turnout.gguf.container import GGUFFile

    if path.suffix.lower() != ".gguf" and not _starts_as_gguf(path):
        raise ValueError(f"{path} is an imatrix of the old format, without counts: run a newer llama-imatrix")
    file = GGUFFile.open(path)
    layers: dict[int, dict[str, NDArray[np.float64]]] = {}
    for name, tensor in file.tensors.items():
        if (match := _COUNTS.fullmatch(name)) and tensor.data.numel():
            if tensor.type != "F32":
                raise ValueError(f"{path} is damaged: {name} is {tensor.type}, and not F32")
            layers.setdefault(int(match[1]), {})[match[2]] = (
                tensor.data.numpy().view("<f4").ravel().astype(float)
            )
    if not layers and file.metadata.get("general.type") != "imatrix":
        raise ValueError(f"{path} is a model, and not an imatrix: run `turnout audit {path} TEXT`")
    return layers


def _starts_as_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"
