"""The model that a run starts from: a new one, or with `--init-from` a saved one's settings and weights."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from turnout.data.tokenizers import tokenizer_named
from turnout.layer.moe import MoE
from turnout.model.block import Block, DenseFFN
from turnout.model.config import DecoderConfig
from turnout.model.tensors import put, saved_tensors
from turnout.saved.decoder import SavedDecoder
from turnout.saved.models import Loading, SavedModel
from turnout.surgery.changes import Changes
from turnout.train.config import Overrides, RunConfig, merged


def settings_from(origin: SavedModel, given: Overrides) -> Overrides:
    """Combine a saved model's settings with the user's, which must not change its shape or tokenizer."""
    origin.check_causal()
    origin.check_unquantized()
    settings, wanted = origin.run_settings(), given.get("model", {})
    free = {"context", "capacity_factor"} & settings["model"].keys()
    fixed = [key for key, value in wanted.items() if key not in free and value != settings["model"].get(key)]
    if fixed := fixed or [key for key in given.get("training", {}) if key == "tokenizer"]:
        raise ValueError(f"--init-from takes {fixed[0]} from {origin.name}: leave that setting out")
    return merged(settings, given)


def model_to_train(config: RunConfig, origin: SavedModel | None, trust_remote_code: bool) -> SavedModel:
    """Return the `SavedModel` to train. A decoder uses `config`, which may add aux-loss-free balancing."""
    if isinstance(config.model, DecoderConfig):
        name = config.training.tokenizer
        tokenizer = origin.tokenizer if origin else tokenizer_named(name, trust_remote_code)
        changes = origin.changes if origin else Changes()
        loading = Loading("cpu", trust_remote_code=True)  # the user has consented to any router by now
        return SavedDecoder(
            name="the run", loading=loading, config=config.model, tokenizer=tokenizer, changes=changes
        )
    if origin is None:
        raise ValueError("model_type is not a setting: to continue a transformers model, pass --init-from")
    origin.check_context(config.model.context)
    return origin


@torch.no_grad()
def zero_outputs(decoder: Any) -> None:
    """Zero the head and each projection into the residual stream, so that blocks start as the identity."""
    decoder.head.weight.zero_()
    for block in (module for module in decoder.modules() if isinstance(module, Block)):
        block.get_parameter("mixer.out.weight").zero_()
        if isinstance(ffn := block.ffn, DenseFFN):
            ffn.down.weight.zero_()
        elif isinstance(ffn, MoE):
            (ffn.experts.w_out if ffn.up is None else ffn.up.weight).zero_()
            if ffn.shared is not None:
                ffn.shared.w_out.zero_()


def fill(meta_model: nn.Module, origin: SavedModel, device: torch.device) -> None:
    """Copy `origin`'s weights into a meta-device model. A new router selection bias starts at zero."""
    loading = replace(origin.loading, dtype=torch.float32)  # 16 bits would round a float32 bias
    state = origin.changed(loading=loading).load_for_changing().state_dict()
    for names, placeholder in saved_tensors(meta_model):
        is_new = names[0].endswith(".selection_bias") and names[0] not in state
        value = torch.zeros(placeholder.shape) if is_new else state[names[0]]
        put(meta_model, names, value.to(device, placeholder.dtype, copy=True))
    meta_model.to(device)
