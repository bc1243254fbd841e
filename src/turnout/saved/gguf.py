"""`SavedModel` for a GGUF file: a transformers model whose weights stay packed and memory-mapped."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from transformers import AutoModelForCausalLM, GenerationConfig

from turnout._output import check_space
from turnout.data.tokenizers import PretrainedTokenizer
from turnout.formats.layouts import FLOAT_FORMATS
from turnout.gguf.reading import GGUFModel
from turnout.gguf.tensors import Parent
from turnout.gguf.tokenizer import end_tokens, tokenizer_from
from turnout.hf import adapters
from turnout.hf.checkpoint import SHARD_BYTES
from turnout.hf.quiet import quietly
from turnout.model.running import use_kernels
from turnout.saved.models import Exported, Loading, Saver, check_utf8
from turnout.saved.offloading import placed
from turnout.saved.transformers import SavedTransformersModel
from turnout.surgery.quantize import unsavable_by_transformers


@dataclass(frozen=True, kw_only=True)
class SavedGGUF(SavedTransformersModel):
    """Its `dtype` is float32, in which llama.cpp computes whatever the weights' types are."""

    gguf: GGUFModel

    @classmethod
    def open_file(cls, name: str, loading: Loading) -> Self:
        """Read the header, and check that the file has exactly the tensors that its metadata describes."""
        if loading.device_map:
            raise ValueError(f"--device-map cannot spread the packed weights of {name}: use --offload")
        gguf = GGUFModel.open(name)
        saved = cls(
            name=name,
            loading=loading,
            config=gguf.config,
            tokenizer=PretrainedTokenizer(tokenizer_from(gguf.file), gguf.config.vocab_size, name),
            base=name,
            base_config=gguf.config,
            adapter=None,
            loader=AutoModelForCausalLM,
            gguf=gguf,
        )
        gguf.located(saved.structure)
        return saved

    def with_adapter(self, name: str) -> Self:
        """Return this model with the PEFT adapter of that folder or Hugging Face name."""
        if adapters.adapted_config(self.structure, adapters.tensor_shapes(name)).get("vocab_size"):
            raise ValueError(f"{name} resizes the vocabulary, which that of {self.base} cannot follow")
        return self.changed(name=name, adapter=name)

    @property
    def gguf_path(self) -> str:
        return self.base

    @cached_property
    def gguf_parent(self) -> Parent:
        return Parent(self.name, self.structure, self.tokenizer.original, gguf=self.gguf)

    @property
    def quantized_formats(self) -> list[str]:
        return sorted({tensor.type for tensor in self.gguf.file.tensors.values()} - FLOAT_FORMATS.keys())

    @property
    def loss_settings(self) -> dict[str, Any]:
        return {}  # the file does not say how the model was trained

    def check_unquantized(self) -> None:
        raise ValueError(
            f"{self.base} is a GGUF file, whose weights stay packed and cannot change: unpack it with "
            "`turnout export --out DIR --dtype bfloat16`. `compress` takes it with --out FILE.gguf"
        )

    def meta_model(self) -> nn.Module:
        return super().meta_model() if self.adapter else self._filled(on_meta=True)

    @property
    def _merges_packed(self) -> bool:
        return bool(self.adapter)

    def _load_weights(self) -> nn.Module:
        model = placed(self._filled(on_meta=False), self.loading.chosen_device, self.loading.offload)
        return use_kernels(unsavable_by_transformers(model)).eval()

    def load_for_changing(self) -> nn.Module:
        if self.adapter:
            self.check_unquantized()
        return self.load()

    def load_mapped(self, scratch: Path) -> nn.Module:
        return super().load_mapped(scratch) if self.adapter else self.load()

    def scratch_bytes(self) -> int:
        return super().scratch_bytes() if self.adapter else 0

    def _filled(self, *, on_meta: bool) -> nn.Module:
        model = self.build(self.loading.chosen_dtype)
        self.gguf.fill(model, self.loading.activations or "int8", on_meta=on_meta)
        return model

    def _generation_config(self) -> Any:
        ends = end_tokens(self.gguf.file) or None
        padding = self.tokenizer.original.pad_token_id
        return GenerationConfig(
            bos_token_id=self.config.bos_token_id, eos_token_id=ends, pad_token_id=padding
        )

    def check_output(self, out: Path, weight_bytes: int) -> None:
        check_utf8(out)
        check_space(out, weight_bytes + min(weight_bytes, SHARD_BYTES))

    def export(self, folder: Path, save: Saver) -> Exported:
        """Unpack the weights, a tensor at a time, into a folder that stock transformers loads."""
        config = deepcopy(self.config)
        config.architectures = [type(self.structure).__name__]
        config.dtype = dtype = self.loading.chosen_dtype or self.stored_dtype
        with quietly(f"cannot write {folder}"):
            for part in (config, self._generation_config(), self.tokenizer.original):
                part.save_pretrained(folder)
        unpacked = SavedTransformersModel.open(str(folder), Loading("cpu", dtype))
        unpacked.write_unpacked(folder, self.changed(loading=unpacked.loading).load_mapped(folder))
        return Exported(config.model_type, 0.0, ["the MTP layers"] if self.gguf.mtp_tensors else [])

    @property
    def stored_dtype(self) -> torch.dtype:
        return FLOAT_FORMATS.get(self.gguf.file.tensors["token_embd.weight"].type, torch.bfloat16)
