"""PEFT adapters: reading their config, loading them onto their base model, and merging them into it."""

import json
import re
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import nn
from transformers.utils.hub import cached_file, has_file
from transformers.utils.peft_utils import find_adapter_config_file

from turnout.formats.quantized import PackedWeights
from turnout.hf.internals import uses_turnout_experts
from turnout.hf.lora import use_low_rank_gemms
from turnout.hf.quiet import quietly

Shapes = Mapping[str, torch.Size]
_TOKENIZER_FILES = (
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


def adapter_settings(name: str) -> dict[str, Any]:
    """Read a PEFT adapter's config. It is empty for a model that is not an adapter."""
    if Path(name).is_file():
        raise ValueError(f"{name} is a file: a model is a folder, a .gguf file or a Hugging Face name")
    with quietly(f"there is no folder {name}, and no model of that name"):
        adapter = find_adapter_config_file(name)
    if adapter is None:
        return {}
    with quietly(f"cannot read {adapter}"):
        settings = dict(json.loads(Path(adapter).read_text(encoding="utf-8-sig")))
    if settings.get("num_virtual_tokens"):
        method = settings.get("peft_type")
        raise ValueError(f"{name} is a {method} adapter: its added tokens cannot be audited")
    if not settings.get("base_model_name_or_path"):
        raise ValueError(f"{adapter} does not name the model that it adapts, in base_model_name_or_path")
    return settings


def base_of(settings: Mapping[str, Any]) -> str:
    """Name an adapter's base model. If it pins a revision on the Hub, that is downloaded."""
    base, revision = str(settings["base_model_name_or_path"]), settings.get("revision")
    if revision in (None, "main") or Path(base).exists():
        return base
    with quietly(f"cannot fetch revision {revision} of {base}"):
        return snapshot_download(base, revision=revision, ignore_patterns=["*/*", "consolidated*", "*.gguf"])


def adapted_classes(adapter: dict[str, Any], config: Any) -> list[str]:
    """Name the model classes that an adapter was probably trained on."""
    trained_on = (adapter.get("auto_mapping") or {}).get("base_model_class")
    return [trained_on] if trained_on else config.architectures or []


def tensor_shapes(name: str) -> Shapes:
    """Read the shapes of an adapter's tensors, named as in the model that it was trained on."""
    from peft import load_peft_weights

    with quietly(f"cannot read the weights of the adapter {name}"):
        tensors = load_peft_weights(name, device="cpu")
    return {key.removeprefix("base_model.model."): tensor.shape for key, tensor in tensors.items()}


def adapted_config(model: Any, shapes: Shapes) -> dict[str, Any]:
    """Return the settings in which `model` differs once the adapter is merged into it.

    An adapter may bring a resized vocabulary, and may change one of two tied matrices without the other.
    """
    matrices = (model.get_input_embeddings(), model.get_output_embeddings())
    names = "|".join(re.escape(name) for name, module in model.named_modules() if module in matrices)
    touched = {key: shape for key, shape in shapes.items() if re.match(rf"({names})\.", key)}
    whole = rf"({names})(\.token_adapter)?(\.base_layer)?\.weight"
    sizes = {shape[0] for key, shape in touched.items() if re.fullmatch(whole, key)}
    settings: dict[str, Any] = {"vocab_size": max(sizes)} if sizes - {matrices[0].num_embeddings} else {}
    is_tied = matrices[1] is not None and matrices[0].weight is matrices[1].weight
    return settings | ({"tie_word_embeddings": False} if touched and is_tied else {})


def with_adapter(model: Any, name: str, vocabulary: int, *, needs_all: bool) -> Any:
    """Wrap `model` in a `PeftModel`. Weights that PEFT ignores cause a warning, or raise if `needs_all`."""
    from peft import PeftConfig, PeftModel

    with quietly(f"cannot load the adapter {name}"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if vocabulary != model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(vocabulary, mean_resizing=False)  # the adapter has the values
        config = PeftConfig.from_pretrained(name)
        if config.task_type != "CAUSAL_LM" or not model.can_generate():
            config.task_type = None  # its wrapper would look for a task's head
        adapted = PeftModel.from_pretrained(model, name, config=config, torch_device="cpu")
    said = " ".join(str(warning.message) for warning in caught)
    if missing := re.search(r"missing adapter keys: \['(.*?)'", said):
        raise ValueError(f"cannot load the adapter {name}: it has missing adapter keys, such as {missing[1]}")
    if unused := re.search(r"unexpected adapter keys: \['(.*?)'", said):
        message = f"PEFT ignores some weights of the adapter {name}, such as {unused[1]}"
        if needs_all:
            raise ValueError(f"{message}, so merging it would lose them")
        warnings.warn(message, stacklevel=1)
    use_low_rank_gemms(adapted)
    return adapted


def replace_side_files(folder: Path, name: str, tokenizer: Any) -> None:
    """Among the base model's files in `folder`, put the adapter's tokenizer and generation config, if any."""
    if tokenizer.name_or_path == name:
        for file in (*_TOKENIZER_FILES, *tokenizer.vocab_files_names.values()):
            (folder / file).unlink(missing_ok=True)  # a leftover would override the adapter's settings
        shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
        tokenizer.save_pretrained(folder)
    if has_file(name, "generation_config.json"):
        shutil.copyfile(str(cached_file(name, "generation_config.json")), folder / "generation_config.json")


def merge_into_parameters(adapted: nn.Module) -> None:
    """Merge what PEFT would add anew in every pass: LoRA on routers, and on experts off our kernels."""
    from peft.tuners.lora import ParamWrapper

    for wrapper in adapted.modules():
        if isinstance(wrapper, ParamWrapper) and not (weights := wrapper.get_param()).is_meta:
            is_on_kernel = weights.dim() == 3 and uses_turnout_experts(wrapper.get_base_layer())
            if not (is_on_kernel or isinstance(weights, PackedWeights)):
                wrapper.merge()


def merged(adapted: Any, name: str, *, unties: bool) -> nn.Module:
    """Merge the adapter into its base model, and return that."""
    if getattr(adapted.active_peft_config, "layer_replication", None):
        raise ValueError(f"{name} repeats layers of its base model, so it cannot be merged into it")
    for module in adapted.get_output_embeddings().modules() if unties else ():
        if (weight := dict(module.named_parameters(recurse=False)).get("weight")) is not None:
            module.weight = nn.Parameter(weight.detach().clone())
    with quietly(f"cannot merge the adapter {name}"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        return adapted.merge_and_unload().requires_grad_()
