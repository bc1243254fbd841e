"""Pruning the multi-token prediction (MTP) layers of a checkpoint, which transformers does not load.

Inference servers build them with the config's sizes, so they must shrink with the model. No calibration
token reaches them, so weight magnitude decides what stays. They only draft tokens, which the model checks.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from turnout._files import open_tensors
from turnout.hf.configs import MoESizes

_EXPERT = re.compile(r"(?P<block>.*)\.experts\.(?:(?P<number>\d+)\.)?(?P<part>.*_proj.*|w[123]\b.*)")
_OTHER_MODALITY = re.compile("vis|image|audio|talker")
_ROUTER = re.compile(r"(gate|router|moe_statics)\..*|.*(e_score_correction|expert)_bias")


def pruned(tensors: dict[str, Tensor], before: MoESizes, after: MoESizes, groups: int) -> dict[str, Tensor]:
    """Prune every MoE block among a checkpoint's `tensors` from the sizes `before` to those `after`."""
    blocks: dict[str, list[re.Match[str]]] = defaultdict(list)
    for match in filter(None, map(_EXPERT.fullmatch, tensors)):
        if not _OTHER_MODALITY.search(match["block"]):
            blocks[match["block"]].append(match)
    result = dict(tensors)
    for block, matches in blocks.items():
        experts = _by_expert(tensors, matches)
        if len(experts) != before.num_experts:
            continue  # it has sizes of its own
        scores = torch.tensor(
            [sum(float(part.float().square().sum()) for part in e.values()) for e in experts]
        )
        by_group = scores.view(groups, -1)
        starts = torch.arange(groups)[:, None] * by_group.shape[1]
        kept = (largest(by_group, after.num_experts // groups) + starts).flatten()
        experts = [_narrowed(experts[number], before.d_hidden, after.d_hidden) for number in kept.tolist()]
        for match in matches:
            del result[match.string]
        for part in experts[0]:
            if f"{block}.experts.{part}" in tensors:
                result[f"{block}.experts.{part}"] = torch.stack([expert[part] for expert in experts])
            else:
                result |= {f"{block}.experts.{n}.{part}": expert[part] for n, expert in enumerate(experts)}
        for name, tensor in tensors.items():
            is_routers = name.startswith(f"{block}.") and _ROUTER.fullmatch(name.removeprefix(f"{block}."))
            if is_routers and before.num_experts in tensor.shape:
                result[name] = tensor.index_select(tensor.shape.index(before.num_experts), kept)
        warnings.warn(
            f"{block} never runs in transformers, so it was pruned by weight magnitude", stacklevel=1
        )
    return result


def prune_file(path: Path, resize: Callable[[dict[str, Tensor]], dict[str, Tensor]]) -> None:
    """Prune a safetensors file that holds MoE blocks, as an MTP layer outside the model's index does."""
    with open_tensors(path) as file:
        names, metadata = file.offset_keys(), file.metadata()
        if not any(map(_EXPERT.fullmatch, names)):
            return
        tensors = resize({name: file.get_tensor(name).clone() for name in names})
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)


def _by_expert(tensors: dict[str, Tensor], matches: list[re.Match[str]]) -> list[dict[str, Tensor]]:
    """List each expert's tensors, whether the checkpoint numbers or stacks them."""
    experts: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for match in matches:
        tensor = tensors[match.string]
        for number, part in [(int(match["number"]), tensor)] if match["number"] else enumerate(tensor):
            experts[number][match["part"]] = part
    return [experts[number] for number in sorted(experts)]


def _narrowed(expert: dict[str, Tensor], before: int | None, after: int | None) -> dict[str, Tensor]:
    """Keep the hidden units whose columns of the output matrix are largest."""
    down = next(name for name, part in expert.items() if name.startswith(("down", "w2")) and part.dim() == 2)
    if not after or after == before or expert[down].shape[1] != before:
        return expert
    units = largest(expert[down].float().norm(dim=0), after)
    narrowed = expert | {down: expert[down][:, units]}
    for name, part in expert.items():
        if not name.startswith(("down", "w2")):  # gate and up rows, apart or one above the other
            narrowed[name] = part.unflatten(0, (-1, before))[:, units].flatten(0, 1)
    return narrowed


def largest(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` highest scores along the last axis, in ascending order."""
    return scores.argsort(descending=True, stable=True)[..., :count].sort().values
