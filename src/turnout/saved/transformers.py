"""`SavedModel` for a transformers model, or a PEFT adapter of one."""

import inspect
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from accelerate import big_modeling
from accelerate.hooks import remove_hook_from_module
from huggingface_hub import cached_assets_path
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from turnout._files import new_folder
from turnout.data.tokenizers import PretrainedTokenizer
from turnout.hf import adapters, configs, internals, opening
from turnout.hf.layers import check_not_quantized, reports_balancing_loss
from turnout.hf.quiet import quietly
from turnout.model.running import device_of, language_model, logit_error, logits_of, use_kernels
from turnout.model.tensors import put, saved_tensors
from turnout.observe.layers import find_layers, has_moe_layers
from turnout.saved.folders import save_checked
from turnout.saved.models import Exported, Loading, SavedModel, slice_width
from turnout.saved.offloading import MappedFile, run_experts_on_cpu, stacked_names
from turnout.surgery.changes import ExpertShape
from turnout.surgery.experts import expert_layers

_USUAL_CONTEXT, _TRAINING_CONTEXT, _PROBE_TOKENS = 512, 256, 32
# The usual defaults train a small model from scratch, and would wipe out what a pretrained one has learnt.
_TRAINING = {"steps": 200, "batch_size": 4, "learning_rate": 1e-4, "beta1": 0.9, "weight_decay": 0.0}
_VALIDATION = {"eval_tokens": 1 << 12, "final_eval_tokens": 1 << 14}


@dataclass(frozen=True, kw_only=True)
class SavedTransformersModel(SavedModel):
    """A transformers model: `base` has its config and weights, and `loader` is its Auto class."""

    tokenizer: PretrainedTokenizer
    base: str
    adapter: str | None  # the folder or name of a PEFT adapter
    loader: Any

    distillation_rate = 5e-6

    @classmethod
    def open(cls, name: str, loading: Loading) -> Self:
        """Read the config and tokenizer of a folder or a Hugging Face name, and refuse what cannot run."""
        adapter, trusted = adapters.adapter_settings(name), loading.trust_remote_code
        base = str(adapter.get("base_model_name_or_path", name))
        try:
            config = opening.open_config(base, trusted)
        except (OSError, ValueError) as error:
            if adapter:
                raise ValueError(f"{name} adapts {base}, its base_model_name_or_path: {error}") from error
            raise
        check_not_quantized(config)
        loader = opening.loader_for(config, adapters.adapted_classes(adapter, config) if adapter else [])
        with quietly(f"cannot build {base}"), torch.device("meta"):
            structure = loader.from_config(config, trust_remote_code=trusted)
        structure.tie_weights()
        has_tokenizer = Path(name, "tokenizer_config.json").exists()
        tokenizer = opening.open_tokenizer(name if has_tokenizer else base, trusted)
        saved = cls(
            name=name,
            loading=loading,
            config=structure.config,
            tokenizer=PretrainedTokenizer(tokenizer, structure.get_input_embeddings().num_embeddings, name),
            dtype=structure.config.dtype or torch.float32,
            base=base,
            adapter=None if name == base else name,
            loader=loader,
        )
        vars(saved)["structure"] = structure
        return saved

    @property
    def longest_context(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def usual_context(self) -> int:
        return min(_USUAL_CONTEXT, self.longest_context or _USUAL_CONTEXT)

    def check_causal(self) -> None:
        if self.loader.__name__ not in ("AutoModelForCausalLM", "AutoModelForImageTextToText"):
            family = self.config.model_type
            raise ValueError(f"{self.name} does not continue text: this {family} is no causal language model")

    def build(self, dtype: torch.dtype | None = None) -> Any:
        """Build on the meta device. Buffers that are never saved, such as RoPE's, get their real values."""
        dtype, trusted = dtype or self.dtype, self.loading.trust_remote_code
        with quietly(f"cannot build {self.base}"), torch.device("meta"):
            model = self.loader.from_config(deepcopy(self.config), dtype=dtype, trust_remote_code=trusted)
        model.tie_weights()
        saved = model.state_dict().keys()
        for name, buffer in model.named_buffers(remove_duplicate=False):
            if name not in saved:
                put(model, [name], torch.empty_like(buffer, device="cpu"))
        with torch.random.fork_rng(devices=[]):
            model.initialize_weights()  # as from_pretrained does, to compute those buffers
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and internals.stays_in_float32(model, name):
                tensor.data = tensor.data.float()
        if generation := self._generation_config():
            model.generation_config = generation
        return model

    def trainable_meta_model(self, device: torch.device) -> nn.Module:
        model = super().trainable_meta_model(device)
        return use_kernels(model) if self.changes or device.type == "cpu" else model

    def resized(self, shape: ExpertShape) -> Self:
        return replace(self, config=configs.resized(self.config, **shape.model_dump()))

    def upcycled(self, num_experts: int, top_k: int, split: int) -> Self:
        d_hidden = slice_width(getattr(self.config, "intermediate_size", split), split)
        config = configs.sparse_config(self.config, num_experts=num_experts, top_k=top_k, d_hidden=d_hidden)
        return replace(self, config=config)

    def run_settings(self) -> dict[str, dict[str, Any]]:
        model = {
            "model_type": self.config.model_type,
            "moe_layers": len(find_layers(self.structure)) if has_moe_layers(self.structure) else 0,
            "context": min(self.usual_context, _TRAINING_CONTEXT),
        }
        return {"model": model, "training": _TRAINING | _VALIDATION, "balance": {"coefficient": 0.01}}

    @property
    def masks_padding(self) -> bool:
        return not self.config.is_encoder_decoder  # Switch's own loss ignores the mask

    @cached_property
    def _reports_loss(self) -> bool:
        # transformers' load-balancing loss assumes that every layer has the config's sizes.
        return reports_balancing_loss(self.structure) and not self.changes.experts

    @property
    def loss_settings(self) -> dict[str, Any]:
        coefficient = getattr(self.config.get_text_config(), "router_aux_loss_coef", None)
        if self._reports_loss and coefficient and not self.run:
            return {"coefficient": float(coefficient), "convention": "transformers"}
        return self.run

    def route(self, model: nn.Module, tokens: Tensor, mask: Tensor) -> float | None:
        options: dict[str, Any] = {"use_cache": False}
        if self._reports_loss:
            options["output_router_logits"] = True
        if "logits_to_keep" in inspect.signature(self.structure.forward).parameters:
            options["logits_to_keep"] = 1
        if self.config.is_encoder_decoder:
            options |= {"decoder_input_ids": tokens, "decoder_attention_mask": mask.long()}
        output = model(input_ids=tokens, attention_mask=mask.long(), **options)
        losses = [output.get(name) for name in ("aux_loss", "encoder_aux_loss", "decoder_aux_loss")]
        reported = [float(loss) for loss in losses if isinstance(loss, Tensor)]
        return sum(reported) / len(reported) if reported else None

    def load(self) -> nn.Module:
        model = self._load_with_adapter()
        if self.adapter and not (self.changes.quantized or self.loading.offload):
            from peft.tuners.lora import ParamWrapper

            # PEFT would add the adapter to every expert in every pass, which takes seconds for each token.
            for wrapper in model.modules():
                if isinstance(wrapper, ParamWrapper) and not wrapper.get_param().is_meta:
                    wrapper.merge()
        return model

    def load_for_changing(self) -> nn.Module:
        model = self._load_with_adapter()
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError(f"--device-map left part of {self.name} on disk, where it cannot be changed")
        if not self.adapter:
            return model
        self.check_unquantized()
        return model.merge_and_unload().requires_grad_()

    def _load_with_adapter(self) -> Any:
        if self.read:
            model = super().load()
        else:
            model = self._load_offloaded() if self.loading.offload else self._from_pretrained()
        if self.loading.offload or all(parameter.is_cpu for parameter in model.parameters()):
            use_kernels(model)
        if self.adapter:
            from peft import PeftModel

            with quietly(f"cannot load the adapter {self.adapter}"), warnings.catch_warnings():
                warnings.filterwarnings("error", "Found missing adapter keys")  # they would change nothing
                model = PeftModel.from_pretrained(model, self.adapter)
        return model.eval()

    def _from_pretrained(self, **placing: Any) -> Any:
        device = self.loading.chosen_device
        device_map = self.loading.device_map or (None if device.type == "cpu" else device)
        with quietly(f"cannot load {self.base}"):
            model, outcome = self.loader.from_pretrained(
                self.base,
                dtype=self.loading.chosen_dtype or "auto",
                trust_remote_code=self.loading.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are listed, and can be named below
                **(placing or {"device_map": device_map}),
            )
        # transformers fills these with random numbers.
        lacking = [*outcome["missing_keys"], *(key for key, *_ in outcome["mismatched_keys"])]
        lacking = sorted(key for key in lacking if self.loading.needs_head or not key.startswith("lm_head."))
        if lacking:
            raise ValueError(
                f"{self.base} does not match its config.json: {len(lacking)} weights are missing or of "
                f"another shape, such as {lacking[0]}"
            )
        return model

    def _load_offloaded(self) -> nn.Module:
        """Load all but the experts, which are memory-mapped from the checkpoint or a converted copy."""
        self.check_sparse()
        banks = [f"{layer.name}.experts" for layer in expert_layers(self.structure)]
        devices = dict(_device_map(self.structure, "", banks, self.loading.chosen_device))
        # The system's temporary folder may be memory. A deleted file lasts while it is mapped.
        with tempfile.TemporaryDirectory(dir=cached_assets_path("turnout")) as scratch:
            with internals.replaced(big_modeling.logger, "disabled", True):  # it warns of meta tensors
                model = self._from_pretrained(device_map=devices, offload_folder=scratch)
            index = internals.offload_index(model.get_submodule(banks[0]))
            remove_hook_from_module(model, recurse=True)
            vars(model).pop("hf_device_map", None)
            unloaded = [name for name, tensor in model.state_dict().items() if tensor.is_meta]
            paths = {name: index[name]["safetensors_file"] for name in unloaded}
            files = {path: MappedFile(Path(path)) for path in set(paths.values())}
        on_disk = stacked_names(self.structure) if self.loading.offload == "disk" else []
        for name, path in paths.items():
            tensor = files[path].tensor(index[name]["weight_name"])
            put(model, [name], tensor if name in on_disk else tensor.clone())
        run_experts_on_cpu(model, {name: files[paths[name]] for name in on_disk})
        return model

    def save_config(self, folder: Path, dtype: torch.dtype) -> dict[str, Any]:
        config, structure = deepcopy(self.config), self.structure
        config.dtype, config.architectures = dtype, [type(structure).__name__]
        with quietly("cannot write the config and the tokenizer"):
            if structure.is_remote_code():  # type: ignore[operator]
                folder.mkdir(exist_ok=True)
                custom_object_save(structure, folder, config=config)
            for part in (config, self.tokenizer.original, self._generation_config()):
                if part is not None:
                    part.save_pretrained(folder)
        return {}

    def save_stock(self, folder: Path, model: nn.Module) -> bool:
        dtype = language_model(model).embedding.weight.dtype
        stock, state = self.build(dtype), model.state_dict()
        for names, _ in saved_tensors(stock):
            put(stock, names, state[names[0]])
        with quietly("cannot write the weights"):
            stock.save_pretrained(folder)
        self.save_config(folder, dtype)
        return True

    @torch.no_grad()
    def load_stock(self, probe: Tensor) -> nn.Module:
        model = self._from_pretrained()
        with quietly("transformers cannot run the saved model"):
            logits_of(model, probe[:1, :4].to(device_of(model)))
        return model

    def export(self, out: Path) -> Exported:
        model, probe = self.load_for_changing(), torch.arange(min(_PROBE_TOKENS, self.usual_context))[None]
        with new_folder(out) as draft:
            save_checked(draft, self, model, probe)
            stock = self.open(str(draft), replace(self.loading, dtype="auto")).load_stock(probe)
            error = logit_error(stock, model, probe)
        return Exported(self.config.model_type, error, [])

    def _generation_config(self) -> Any:
        with quietly(f"cannot read the generation config of {self.base}"), suppress(OSError):
            return GenerationConfig.from_pretrained(self.base)
        return None


def _device_map(
    module: Any, path: str, on_disk: list[str], device: torch.device
) -> Iterator[tuple[str, Any]]:
    """Yield non-overlapping `device_map` entries: "disk" for the modules `on_disk`, `device` for the rest."""
    if not any(name.startswith(path) and name != path[:-1] for name in on_disk):
        yield path[:-1], "disk" if path[:-1] in on_disk else str(device)
        return
    for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        yield path + name, str(device)
    for name, child in module.named_children():
        yield from _device_map(child, f"{path}{name}.", on_disk, device)
