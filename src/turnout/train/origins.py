"""The model of a run that continues a saved one."""

from typing import Any

import torch
from torch import nn

from turnout.observe.layers import find_layers, has_moe_layers
from turnout.saved.families import DecoderFamily, Family, TransformersFamily
from turnout.saved.models import SavedModel
from turnout.saved.tokenizers import tokenizer_named
from turnout.surgery.tensors import put, saved_tensors
from turnout.train.config import Overrides, PretrainedSettings, RunConfig, merged

# The usual settings suit a small model that knows nothing. They would wipe out what a trained one knows.
_FOR_A_DECODER = {"training": {"learning_rate": 1e-3}}
_FOR_TRANSFORMERS = {
    "training": {
        "steps": 200,
        "batch_size": 4,
        "learning_rate": 1e-4,
        "beta1": 0.9,
        "weight_decay": 0.0,
        "eval_tokens": 1 << 12,
        "final_eval_tokens": 1 << 14,
    },
    "balance": {"coefficient": 0.01},
}
_TRAINING_CONTEXT = 256


def settings_from(origin: SavedModel, given: Overrides) -> Overrides:
    """The model's own shape and tokenizer, under what is given."""
    origin.check_causal()
    origin.check_wide()
    family, own = origin.family, dict[str, Any]()
    if isinstance(family, DecoderFamily):
        own, usual, free = family.config.model_dump(), _FOR_A_DECODER, {"context", "capacity_factor"}
    else:
        assert isinstance(family, TransformersFamily)
        skeleton, context = family.skeleton(), min(family.usual_context, _TRAINING_CONTEXT)
        layers = len(find_layers(skeleton)) if has_moe_layers(skeleton) else 0
        own = {"model_type": family.config.model_type, "moe_layers": layers, "context": context}
        usual, free = _FOR_TRANSFORMERS, {"context"}
        family.check_context(given.get("model", {}).get("context", context), origin.name)
    fixed = [
        key for key, value in given.get("model", {}).items() if key not in free and value != own.get(key)
    ]
    if fixed := fixed or [key for key in given.get("training", {}) if key == "tokenizer"]:
        raise ValueError(f"--init-from takes {fixed[0]} from {origin.name}: leave that setting out")
    return merged({"model": own}, usual, given)


def family_of(config: RunConfig, origin: SavedModel | None, trust_remote_code: bool) -> Family:
    if isinstance(config.model, PretrainedSettings):
        if origin is None:
            raise ValueError(
                "model_type is not a setting: to continue a transformers model, pass --init-from"
            )
        return origin.family
    if origin:
        return DecoderFamily(config.model, origin.family.tokenizer)
    return DecoderFamily(config.model, tokenizer_named(config.training.tokenizer, trust_remote_code))


def fill(skeleton: nn.Module, origin: SavedModel, device: torch.device) -> None:
    """A selection bias that the run has added starts at zero."""
    state = origin.load_for_changing().state_dict()
    for names, form in saved_tensors(skeleton):
        is_new = names[0].endswith(".selection_bias") and names[0] not in state
        value = torch.zeros(form.shape) if is_new else state[names[0]]
        put(skeleton, names, value.to(device, form.dtype, copy=True))
    skeleton.to(device)
