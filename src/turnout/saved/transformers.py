"""`SavedModel` for a transformers model, or a PEFT adapter of one."""

import inspect
import io
import json
from collections.abc import Collection
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils.hub import has_file

from turnout._folder import Folder
from turnout._output import check_outside
from turnout.data.tokenizers import PretrainedTokenizer
from turnout.hf import adapters, configs, internals, mtp, opening, packed
from turnout.hf.checkpoint import SHARD_BYTES, ParentWeights
from turnout.hf.config_json import any_encoding
from turnout.hf.folder import ModelFolder
from turnout.hf.layers import reports_balancing_loss
from turnout.hf.lora import lay_out_for_decoding
from turnout.hf.quiet import quietly
from turnout.hf.updates import saved_updates
from turnout.kernels.low_rank import LowRank
from turnout.model.running import device_of, logits_of, use_kernels
from turnout.model.tensors import dtype_of, put, saved_tensors
from turnout.observe.layers import find_layers, has_moe_layers
from turnout.saved.devices import make_changeable
from turnout.saved.mapped import MappedCheckpoint, cache_folder, mismatch
from turnout.saved.models import Exported, Kept, Loading, SavedModel, Saver, check_utf8, slice_width
from turnout.saved.offloading import placed
from turnout.saved.spill import unpacked_on_disk
from turnout.saved.transformers_offloading import load_offloaded
from turnout.surgery.changes import ExpertShape
from turnout.surgery.experts import expert_layers
from turnout.surgery.quantize import set_activations, unsavable_by_transformers

_USUAL_CONTEXT, _TRAINING_CONTEXT, _PROBE_TOKENS = 512, 256, 32
_LARGEST_MERGE_ERROR = 1e-3
# The usual defaults train a small model from scratch, and would wipe out what a pretrained one has learnt.
_TRAINING = {"steps": 200, "batch_size": 4, "learning_rate": 1e-4, "beta1": 0.9, "weight_decay": 0.0}
_VALIDATION = {"eval_tokens": 1 << 12, "final_eval_tokens": 1 << 14}


@dataclass(frozen=True, kw_only=True)
class SavedTransformersModel(SavedModel):
    """A transformers model: `base` has its config and weights, and `loader` is its Auto class."""

    tokenizer: PretrainedTokenizer
    base: str
    base_config: Any  # `config` may have been resized, or changed by the adapter
    adapter: str | None  # the folder or name of a PEFT adapter
    loader: Any
    packed_format: str | None = None  # of the weights in `base`, if its publisher has quantised them

    distillation_rate = 5e-6

    @classmethod
    def open(cls, name: str, loading: Loading, tensor_names: Collection[str] = ()) -> Self:
        """Read the config and tokenizer of a folder or a Hugging Face name, and refuse what cannot run.

        `tensor_names` are those of the weights, if they are in a file of Turnout's.
        """
        check_utf8(name)
        adapter, trusted = adapters.adapter_settings(name), loading.trust_remote_code
        base = adapters.base_of(adapter) if adapter else name
        try:
            config = opening.open_config(base, trusted)
        except (OSError, ValueError) as error:
            if adapter:
                raise ValueError(f"{name} adapts {base}, its base_model_name_or_path: {error}") from error
            raise
        packed_format = packed.readable_format(config, base)
        if packed_format and loading.device_map:
            raise ValueError(f"--device-map cannot spread the packed weights of {base}: use --offload")
        packed.remove_quantization(config)  # the model gets ordinary modules
        named_dtype = config.dtype or config.get_text_config().dtype  # without one, the weights decide
        shapes = adapters.tensor_shapes(name) if adapter else {}
        preferred = adapters.adapted_classes(adapter, config) if adapter else []
        loader, structure = opening.best_fit(config, preferred, shapes or tensor_names, base, trusted)
        own_config = deepcopy(structure.config)  # of the text alone, if the class has no vision tower
        own_config.dtype = named_dtype
        adapted = deepcopy(own_config)
        for key, value in (changes := adapters.adapted_config(structure, shapes) if adapter else {}).items():
            for part in (adapted, adapted.get_text_config()):
                vars(part).update({key: value} if hasattr(part, key) else {})
        with quietly(f"cannot reach {name}"):
            has_tokenizer = not adapter or has_file(name, "tokenizer_config.json")
        tokenizer = opening.open_tokenizer(name if has_tokenizer else base, trusted)
        vocabulary = changes.get("vocab_size", structure.get_input_embeddings().num_embeddings)
        saved = cls(
            name=name,
            loading=loading,
            config=adapted,
            tokenizer=PretrainedTokenizer(tokenizer, vocabulary, name),
            dtype=named_dtype or (torch.bfloat16 if packed_format else torch.float32),
            base=base,
            base_config=own_config,
            adapter=name if adapter else None,
            loader=loader,
            packed_format=packed_format,
        )
        if not changes:
            vars(saved)["structure"] = structure
        return saved

    @property
    def longest_context(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def usual_context(self) -> int:
        return min(_USUAL_CONTEXT, self.longest_context or _USUAL_CONTEXT)

    @property
    def quantized_formats(self) -> list[str]:
        return [self.packed_format] if self.packed_format else super().quantized_formats

    def check_unquantized(self) -> None:
        if self.adapter and self.quantized_formats:
            raise ValueError(
                f"{self.name} adapts a quantised model, which cannot change: merge them with `turnout export "
                "--out DIR --dtype bfloat16`. `compress` takes it with --out FILE.gguf"
            )
        super().check_unquantized()

    @cached_property
    def gguf_parent(self) -> Any:
        from turnout.gguf.tensors import Parent  # only this needs the `gguf` package

        self.check_causal()
        folder = ModelFolder(self.base)
        if not Path(self.base).is_dir():
            with quietly(f"cannot load {self.base}"):
                folder.download_weights()
        return Parent(self.name, self.structure, self.tokenizer.original, folder.tensors())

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

    def meta_model(self) -> nn.Module:
        if self._merges_packed:
            self._merge(model := self._base.meta_model(), None)
            return model
        return self._base._mapped(None) if self.packed_format else super().meta_model()

    @cached_property
    def updates(self) -> dict[str, LowRank]:
        """The adapter's update of each weight. It raises a ValueError, with a reason, unless it is LoRA."""
        assert self.adapter
        self._base.changes.apply(structure := self._base.build())
        return saved_updates(self.adapter, structure)

    @property
    def _merges_packed(self) -> bool:
        """Whether it has an adapter on weights that PEFT cannot add it to."""
        return bool(self.adapter and self.quantized_formats)

    def _merge(self, model: nn.Module, scratch: Path | None) -> int:
        from turnout.saved.merging import merge  # only this needs the `gguf` package

        try:
            updates = self.updates
        except ValueError as error:
            raise ValueError(
                f"{self.name} cannot be merged into the quantised {self.base}: {error}"
            ) from error
        return merge(model, updates, scratch, self.loading.chosen_dtype)

    def trainable_meta_model(self) -> nn.Module:
        # transformers' own grouped GEMMs ignore autocast.
        return use_kernels(super().trainable_meta_model())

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
        lay_out_for_decoding(model := self._load_with_adapter(needs_all=False))
        if self.adapter:
            adapters.merge_into_parameters(model)
        return model

    def load_for_changing(self) -> nn.Module:
        if self.packed_format:
            self.check_unquantized()
        return self._merged(self._load_with_adapter(needs_all=True))

    def load_mapped(self, scratch: Path) -> nn.Module:
        if self._merges_packed:
            self._merge(model := self._base.load_mapped(scratch), scratch)
            return model
        if not self._can_map:
            return self.load_for_changing()
        if self.loading.offload:
            self.check_sparse()
        model = placed(self._mapped(scratch), self.loading.chosen_device, self.loading.offload)
        return use_kernels(model).eval()

    def scratch_bytes(self) -> int:
        if self._merges_packed:
            return self._base.scratch_bytes() + self._merge(self._base.meta_model(), None)
        return self._checkpoint.scratch_bytes(self._to_fill()) if self._can_map else 0

    @property
    def _can_map(self) -> bool:
        is_on_cpu = self.loading.chosen_device.type == "cpu" and not self.loading.device_map
        return not (self.adapter or self.read) and (is_on_cpu or bool(self.packed_format))

    @property
    def _base(self) -> Self:
        """The model without its adapter."""
        return replace(self, config=self.base_config, adapter=None) if self.adapter else self

    @cached_property
    def _checkpoint(self) -> MappedCheckpoint:
        return MappedCheckpoint(self.base, self.structure, needs_head=self.loading.needs_head)

    def _to_fill(self) -> nn.Module:
        """Build on the meta device, with the dtypes that `from_pretrained` would give the tensors."""
        model = self.build(dtype := self.loading.chosen_dtype or self.config.dtype or self._checkpoint.dtype)
        for names, tensor in saved_tensors(model) if dtype == torch.float16 else ():
            if tensor.is_floating_point() and internals.overflows_in_float16(model, names[0]):
                put(model, names, tensor.float())
        return model

    def _mapped(self, scratch: Path | None) -> nn.Module:
        """Load the base model on the CPU, memory-mapped. Without a `scratch`, load it on the meta device."""
        self._checkpoint.fill(model := self._to_fill(), scratch)
        if self.loading.activations is not None:
            set_activations(model, self.loading.activations)
        return unsavable_by_transformers(model) if self.packed_format else model

    def _merged(self, model: Any) -> nn.Module:
        if not self.adapter:
            return model
        self.check_unquantized()
        ties = (getattr(config, "tie_word_embeddings", False) for config in (self.base_config, self.config))
        model = adapters.merged(model, self.adapter, unties=len(set(ties)) > 1)
        model.config.tie_word_embeddings = getattr(self.config, "tie_word_embeddings", False)
        return model

    def _load_with_adapter(self, *, needs_all: bool) -> Any:
        """With `needs_all`, every weight of the model and its adapter must be in memory, to be changed."""
        model = self._base._load_weights()
        if needs_all:
            make_changeable(model, self.name)
        if self.loading.offload or all(parameter.is_cpu for parameter in model.parameters()):
            use_kernels(model)
        if self.adapter:
            model = adapters.with_adapter(model, self.adapter, self.tokenizer.vocabulary, needs_all=needs_all)
        return model.eval()

    def _load_weights(self) -> Any:
        if self.read:
            return SavedModel.load(self)
        if self.packed_format:
            return self.load_mapped(cache_folder())
        if self.loading.offload:
            self.check_sparse()
            return load_offloaded(self.structure, self.loading, self._from_pretrained)
        return self._from_pretrained()

    def _from_pretrained(self, **placing: Any) -> Any:
        device = self.loading.chosen_device
        device_map = self.loading.device_map or (None if device.type == "cpu" else device)
        with quietly(f"cannot load {self.base}"), any_encoding():
            model, outcome = self.loader.from_pretrained(
                self.base,
                config=deepcopy(self.config),
                dtype=self.loading.chosen_dtype or "auto",
                trust_remote_code=self.loading.trust_remote_code,
                use_kernels=False,  # on a GPU it would swap in layers from the Hub, made for inference
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are listed, and can be named below
                **(placing or {"device_map": device_map}),
            )
        # transformers fills these with random numbers.
        lacking = [*outcome["missing_keys"], *(key for key, *_ in outcome["mismatched_keys"])]
        lacking = sorted(key for key in lacking if self.loading.needs_head or not key.startswith("lm_head."))
        if lacking:
            raise mismatch(self.base, lacking)
        return model

    def check_output(self, out: Path, weight_bytes: int) -> None:
        check_utf8(out)
        check_outside(out, self.base)
        weight_bytes += min(weight_bytes, SHARD_BYTES)  # a shard's tensors wait in temporary files
        side_files, _ = ModelFolder(self.base).side_files()
        for file in side_files:
            with file.open("rb") as readable:  # a file that cannot be copied must fail now
                weight_bytes += readable.seek(0, io.SEEK_END)
        super().check_output(out, weight_bytes)

    def save_all_but_weights(self, folder: Path, model: nn.Module, kept: Kept) -> dict[str, Any]:
        with quietly(f"cannot write {folder}"):
            self._save_side_files(folder, model)
            self._parent_weights(kept).set_aside(folder, model)
        return {}

    def save_stock(self, folder: Path, model: nn.Module, kept: Kept) -> bool:
        with quietly(f"cannot write {folder}"):
            self._save_side_files(folder, model)
            self._parent_weights(kept).write(folder, model, partial(unpacked_on_disk, folder=folder))
        return True

    def _resize(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Prune the MoE blocks that the model does not load to the config's sizes."""
        before, after = configs.sizes_of(self.base_config), configs.sizes_of(self.config)
        if before == after:
            return tensors
        return mtp.pruned(tensors, before, after, expert_layers(self.structure)[0].groups)

    def _parent_weights(self, kept: Kept) -> ParentWeights:
        is_upcycled = self.config.model_type != self.base_config.model_type
        parent = replace(self, config=self.base_config).structure if is_upcycled else self.structure
        dtype = self.loading.chosen_dtype
        return ParentWeights(ModelFolder(self.base), parent, self.structure, kept, self._resize, dtype)

    def _save_side_files(self, folder: Path, model: nn.Module) -> None:
        """Copy the parent's files, and edit its config.json no more than the changes need."""
        parent, config, structure = ModelFolder(self.base), deepcopy(self.config), self.structure
        folder.mkdir(exist_ok=True)
        parent.copy_side_files(folder)
        if self.adapter:
            adapters.replace_side_files(folder, self.adapter, self.tokenizer.original)
        for file in folder.glob("*.safetensors") if config != self.base_config else ():
            mtp.prune_file(file, self._resize)
        if structure.is_remote_code():  # type: ignore[operator]
            custom_object_save(structure, folder, config=config)  # it may live in another repository
        if config.model_type != self.base_config.model_type:
            config.architectures = [type(structure).__name__]
        dtype = str(dtype_of(model)).removeprefix("torch.")
        settings = configs.updated_settings(parent.settings(), self.base_config, config, dtype)
        packed.remove_quantization(settings)
        Folder(folder).config.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

    @torch.no_grad()
    def load_stock(self, probe: Tensor, scratch: Path | None = None) -> nn.Module:
        model = self._mapped(scratch).eval() if scratch and self._can_map else self._from_pretrained()
        with quietly("transformers cannot run the saved model"):
            logits_of(model, probe[:1, :4].to(device_of(model)))
        return model

    @torch.no_grad()
    def export(self, folder: Path, save: Saver) -> Exported:
        if self.quantized_formats:
            return self._export_unpacked(folder)
        model = self._load_with_adapter(needs_all=True)
        is_float32 = (self.loading.chosen_dtype or self.dtype) == torch.float32
        probe = torch.arange(min(_PROBE_TOKENS, self.usual_context))[None] % self.tokenizer.vocabulary
        expected = logits_of(model, probe)[0].float()
        actual = logits_of(save(self, self._merged(model), probe), probe)[0].float()
        error = float((actual - expected).norm() / expected.norm())
        # In 16 bits, merging rounds the weights, which can change a token's experts.
        if is_float32 and not error <= _LARGEST_MERGE_ERROR:
            raise ValueError(f"merging {self.name} changes its logits by {error:.1%}, so nothing was written")
        return Exported(self.config.model_type, error, [])

    def _export_unpacked(self, folder: Path) -> Exported:
        """Dequantise and check a tensor at a time, since the result may be much larger than the RAM."""
        with quietly(f"cannot write {folder}"):
            self._save_side_files(folder, model := self.load_mapped(folder))
        self.write_unpacked(folder, model)
        return Exported(self.config.model_type, 0.0, [])

    def write_unpacked(self, folder: Path, model: nn.Module) -> None:
        """Write a packed model's weights beside its config, and check that they load with the same values."""
        with quietly(f"cannot write {folder}"):
            self._parent_weights({}).write(folder, model, partial(unpacked_on_disk, folder=folder))
        reopened = SavedTransformersModel.open(str(folder), self.loading)
        reopened._checkpoint.check_equal(reopened._to_fill(), model, folder)

    def _generation_config(self) -> Any:
        with quietly(f"cannot read the generation config of {self.base}"), any_encoding(), suppress(OSError):
            return GenerationConfig.from_pretrained(self.base)
        return None
