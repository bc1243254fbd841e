"""Loading the frozen model, and giving it a new adapter."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model

from turnout._lora_defaults import default_rank
from turnout._output import is_gguf
from turnout.data.text import absolute
from turnout.finetune.recipe import Recipe
from turnout.formats.quantized import PackedWeights
from turnout.gguf.families import FAMILIES
from turnout.hf.lora_targets import lora_config, parameters_per_rank
from turnout.hf.quiet import quietly
from turnout.model.running import use_kernels
from turnout.saved.models import SavedModel
from turnout.saved.transformers import SavedTransformersModel


def adaptable(saved: SavedModel, recipe: Recipe) -> SavedTransformersModel:
    """Return the model if it can be fine-tuned with these settings, and otherwise say what to do."""
    if not isinstance(saved, SavedTransformersModel) or saved.run:
        raise ValueError(
            f"{saved.name} is not in a format that PEFT adapts: train all its weights with `turnout train "
            "--init-from`, or `turnout export` it first if its preset allows that (`fast` does not)"
        )
    if saved.adapter:
        raise ValueError(
            f"{saved.name} is an adapter: continue its run with --resume and more --steps, or merge it first "
            "with `turnout export`"
        )
    saved.check_causal()
    if recipe.esft or recipe.coefficient:
        saved.check_sparse()
    if recipe.esft and "experts" not in recipe.modules:
        raise ValueError("--esft chooses which experts to train, and --modules leaves them all out")
    if recipe.context:
        saved.check_context(recipe.context)
    return saved


def base_name(name: str) -> str:
    """Name the model so that its adapter finds it from any working folder."""
    return str(absolute(Path(name))) if Path(name).exists() else name


def fingerprint(model: Any) -> str:
    """Hash a few bytes of each frozen weight, which tells another model or quantisation from this one."""
    digest = hashlib.sha256()
    for weights in (weights for weights in model.parameters() if not weights.requires_grad):
        for part in weights.stored() if isinstance(weights, PackedWeights) else [weights]:
            row = part.detach()[(0,) * (part.dim() - 1)].flatten()[:64]
            digest.update(bytes(row.cpu().contiguous().view(torch.uint8).tolist()))
    return digest.hexdigest()


def _skipped(saved: SavedModel) -> tuple[str, ...]:
    """An adapter for a GGUF file should run in llama.cpp, too."""
    return FAMILIES[saved.config.model_type].unadapted if is_gguf(saved.name) else ()


def adapter_size(saved: SavedModel, recipe: Recipe) -> tuple[int, int]:
    """Return the adapter's rank and its number of parameters."""
    per_rank = parameters_per_rank(saved.meta_model(), recipe.modules, _skipped(saved))
    rank = recipe.rank or default_rank(per_rank)
    return rank, rank * per_rank


def with_new_adapter(saved: SavedModel, recipe: Recipe) -> Any:
    assert recipe.rank
    model = saved.load()
    with torch.random.fork_rng(devices=[]), quietly(f"PEFT cannot adapt {saved.name}"):
        torch.default_generator.manual_seed(recipe.seed)
        adapted = get_peft_model(model, lora_config(model, recipe.modules, recipe.rank, _skipped(saved)))
    adapted.active_peft_config.base_model_name_or_path = base_name(saved.name)
    return use_kernels(adapted)
