"""A saved LoRA adapter as plain low-rank updates, by the name of the weights that each one changes."""

from typing import Any

import torch
from torch import nn

from turnout.hf import adapters
from turnout.hf.lora import active_adapters, adapted_parameter, is_lora_layer, update_of, variant_of
from turnout.kernels.low_rank import LowRank
from turnout.model.tensors import put, saved_tensors
from turnout.observe.layers import without_wrappers

# Other ways to initialise an adapter, such as PiSSA, change the base model's weights too.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_VARIANT_SETTINGS = {"use_dora": "DoRA", "layer_replication": "repeated layers", "lora_bias": "a bias"}


def saved_updates(name: str, meta_model: Any) -> dict[str, LowRank]:
    """Read an adapter for `meta_model`, which is used up. Raise a ValueError if it is not plain LoRA."""
    settings = adapters.adapter_settings(name)
    if (method := settings.get("peft_type")) != "LORA":
        raise ValueError(f"it is a {method} adapter, and not LoRA")
    if (start := settings.get("init_lora_weights", True)) not in _PLAIN_INITIALIZATIONS:
        raise ValueError(f"it began with {start}, which changes the base model too")
    if variant := next((title for key, title in _VARIANT_SETTINGS.items() if settings.get(key)), None):
        raise ValueError(f"it has {variant}")
    # PEFT knows how the file's names map to the model's. It needs tensors on the CPU, but not their values.
    for names, tensor in (tensors := saved_tensors(meta_model)):
        put(meta_model, names, torch.zeros((), dtype=tensor.dtype).expand(tensor.shape))
    shapes, tied = adapters.tensor_shapes(name), {key for names, _ in tensors if names[1:] for key in names}
    if other := next((key for key in shapes if not key.endswith((".lora_A.weight", ".lora_B.weight"))), None):
        raise ValueError(f"it holds {other}, which is no LoRA factor of a linear layer or of experts")
    vocabulary = meta_model.get_input_embeddings().num_embeddings
    updates = updates_in(adapters.with_adapter(meta_model, name, vocabulary, needs_all=True))
    if shared := tied & updates.keys():
        raise ValueError(f"it changes {shared.pop()}, but not the weights that are tied to it")
    if 2 * len(updates) != len(shapes):
        raise ValueError("it changes layers that are neither linear layers nor experts")
    return updates


def updates_in(model: nn.Module) -> dict[str, LowRank]:
    """Collect the factors of a model's one active adapter, in float32."""
    updates = {}
    for path, layer in model.named_modules():
        for adapter in active_adapters(layer) if is_lora_layer(layer) else ():
            if variant := variant_of(layer, adapter):
                raise ValueError(f"it has {variant}")
            a, b, scale = update_of(layer, adapter)
            name = f"{without_wrappers(path).replace('.base_layer', '')}.{adapted_parameter(layer)}"
            updates[name] = LowRank(a.detach().float(), b.detach().float(), scale)
    return updates
