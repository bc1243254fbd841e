"""`Pretrained`: a transformers model to load or save. What can be refused is, before its weights load."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import big_modeling
from accelerate.hooks import remove_hook_from_module
from transformers import GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from turnout.hf.layers import check_not_quantized
from turnout.hf.opening import adapted_classes, adapter_settings, loader_for, open_config, open_tokenizer
from turnout.hf.patching import replaced
from turnout.hf.quiet import quietly

_SWITCH_LOSS_WORKS = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)  # 5.17's raises
_CAUSAL_LOADERS = ("AutoModelForCausalLM", "AutoModelForImageTextToText")


@dataclass(frozen=True)
class Pretrained:
    """`skeleton` is the model without its weights. For a PEFT adapter, `base` is the model that it adapts."""

    name: str
    base: str
    loader: Any
    skeleton: Any
    tokenizer: Any
    trust_remote_code: bool
    needs_head: bool

    @classmethod
    def open(cls, name: str, *, trust_remote_code: bool = False, needs_head: bool = True) -> "Pretrained":
        """An audit needs no head, which comes after all routing."""
        adapter = adapter_settings(name)
        base = str(adapter.get("base_model_name_or_path", name))
        try:
            config = open_config(base, trust_remote_code)
        except (OSError, ValueError) as error:
            if adapter:
                raise ValueError(f"{name} adapts {base}, its base_model_name_or_path: {error}") from error
            raise
        check_not_quantized(config)
        loader = loader_for(config, adapted_classes(adapter, config) if adapter else [])
        with quietly(f"cannot build {base}"), torch.device("meta"):
            skeleton = loader.from_config(config, trust_remote_code=trust_remote_code)
        has_own_tokenizer = Path(name, "tokenizer_config.json").exists()
        tokenizer = open_tokenizer(name if has_own_tokenizer else base, trust_remote_code)
        return cls(name, base, loader, skeleton, tokenizer, trust_remote_code, needs_head)

    def empty(self, config: Any, dtype: torch.dtype) -> Any:
        """On the meta device, except for the buffers that are never saved."""
        with quietly(f"cannot build {self.base}"), torch.device("meta"):
            model = self.loader.from_config(
                deepcopy(config), dtype=dtype, trust_remote_code=self.trust_remote_code
            )
        model.tie_weights()
        saved = model.state_dict().keys()
        for name, buffer in model.named_buffers(remove_duplicate=False):
            if name not in saved:
                owner, _, own = name.rpartition(".")
                setattr(model.get_submodule(owner), own, torch.empty_like(buffer, device="cpu"))
        with torch.random.fork_rng(devices=[]):
            model.initialize_weights()  # as from_pretrained does, to compute those
        wide = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and any(part in name for part in wide):
                tensor.data = tensor.data.float()
        if generation := self._generation_config():
            model.generation_config = generation
        return model

    def load(self, device: torch.device, dtype: torch.dtype | None, device_map: str | None) -> Any:
        """In the checkpoint's dtype by default, and without any adapter."""
        return self._load(dtype, device_map=device_map or (None if device.type == "cpu" else device))

    def load_without(
        self, modules: list[str], scratch: Path, device: torch.device, dtype: torch.dtype | None
    ) -> tuple[Any, dict[str, tuple[Path, str]]]:
        """The model with these modules' weights left out, and the file and key of each of those.

        Weights that need no conversion stay in the checkpoint. The others are written to `scratch`.
        """
        devices = dict(_device_map(self.skeleton, "", modules, device))
        with replaced(big_modeling.logger, "disabled", True):  # it would warn of weights on the meta device
            model = self._load(dtype, device_map=devices, offload_folder=str(scratch))
        index = model.get_submodule(modules[0])._hf_hook.weights_map.dataset.index
        remove_hook_from_module(model, recurse=True)
        vars(model).pop("hf_device_map", None)
        left_out = (name for name, tensor in model.state_dict().items() if tensor.is_meta)
        return model, {
            name: (Path(index[name]["safetensors_file"]), index[name]["weight_name"]) for name in left_out
        }

    def _load(self, dtype: torch.dtype | None, **placing: Any) -> Any:
        with quietly(f"cannot load {self.base}"):
            model, outcome = self.loader.from_pretrained(
                self.base,
                dtype=dtype or "auto",
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are listed, and can be named below
                **placing,
            )
        # transformers fills these with random numbers.
        lacking = [*outcome["missing_keys"], *(key for key, *_ in outcome["mismatched_keys"])]
        if lacking := sorted(key for key in lacking if self.needs_head or not key.startswith("lm_head.")):
            raise ValueError(
                f"{self.base} does not match its config.json: {len(lacking)} weights are missing or of "
                f"another shape, such as {lacking[0]}"
            )
        return model

    def adapted(self, model: Any) -> Any:
        if self.name == self.base:
            return model
        from peft import PeftModel

        with quietly(f"cannot load the adapter {self.name}"), warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")  # they would change nothing
            return PeftModel.from_pretrained(model, self.name)

    def save_description(self, folder: Path, config: Any, dtype: torch.dtype) -> None:
        config = deepcopy(config)
        config.dtype, config.architectures = dtype, [type(self.skeleton).__name__]
        with quietly("cannot write the config and the tokenizer"):
            if self.skeleton.is_remote_code():
                folder.mkdir(exist_ok=True)
                custom_object_save(self.skeleton, folder, config=config)
            for part in (config, self.tokenizer, self._generation_config()):
                if part is not None:
                    part.save_pretrained(folder)

    def save_weights(self, folder: Path, model: Any) -> None:
        with quietly("cannot write the weights"):
            model.save_pretrained(folder)

    def _generation_config(self) -> Any:
        with quietly(f"cannot read the generation config of {self.base}"), suppress(OSError):
            return GenerationConfig.from_pretrained(self.base)
        return None

    @property
    def is_causal(self) -> bool:
        return self.loader.__name__ in _CAUSAL_LOADERS

    @property
    def has_own_loss(self) -> bool:
        """A wrapper that has none may fail when it is asked for the routers' logits."""
        if self.skeleton.config.is_encoder_decoder and not _SWITCH_LOSS_WORKS:
            return False
        return any(
            "aux_loss" in name for name in inspect.unwrap(type(self.skeleton).forward).__code__.co_varnames
        )

    def accepts(self, argument: str) -> bool:
        return argument in inspect.signature(self.skeleton.forward).parameters


def _device_map(
    module: Any, path: str, on_disk: list[str], device: torch.device
) -> Iterator[tuple[str, Any]]:
    """No entry lies within another."""
    if not any(name.startswith(path) and name != path[:-1] for name in on_disk):
        yield path[:-1], "disk" if path[:-1] in on_disk else str(device)
        return
    for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        yield path + name, str(device)
    for name, child in module.named_children():
        yield from _device_map(child, f"{path}{name}.", on_disk, device)
