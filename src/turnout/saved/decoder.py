"""`SavedModel` for Turnout's own decoder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from turnout._plugins import import_plugin, is_plugin
from turnout.formats.quantized import PackedWeights
from turnout.model.config import DecoderConfig
from turnout.model.decoder import Decoder
from turnout.model.native import use_native_step
from turnout.model.running import use_kernels
from turnout.model.tensors import put, saved_tensors
from turnout.saved.models import Exported, Kept, SavedModel, Saver, slice_width
from turnout.surgery.changes import ExpertShape


@dataclass(frozen=True, kw_only=True)
class SavedDecoder(SavedModel):
    config: DecoderConfig

    distillation_rate = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_plugin(router := self.config.router):
            import_plugin(router, has_consent=self.loading.trust_remote_code, source=self.name)

    @property
    def longest_context(self) -> int:
        return self.config.context

    usual_context = longest_context

    @property
    def gguf_parent(self) -> Any:
        if self.config.convolution or self.config.qk_norm:
            reason = "with a convolution or QK-norm, as in --preset fast. Only a folder can hold it"
        else:
            reason = "until `turnout export` translates it. Compress it into a folder, and then export that"
        raise ValueError(f"GGUF cannot hold {self.name}, a Turnout decoder, {reason}")

    def build(self, dtype: torch.dtype | None = None) -> Decoder:
        with torch.device("meta"):
            return Decoder(self.config, self.tokenizer.vocabulary).to(dtype or self.dtype)

    def load_for_inference(self) -> nn.Module:
        use_native_step(model := self.load())  # `turnout.hf` would need transformers
        return use_kernels(model) if self.loading.chosen_device.type == "cpu" else model

    def parameters_per_rank(self, ranks: int) -> int:
        return self.config.parameters(self.tokenizer.vocabulary, ranks=ranks)

    def activations_per_token(self, checkpointing: bool) -> int:
        config = self.config
        logits = 2 * self.tokenizer.vocabulary * (1 + config.mtp_modules)
        per_block = config.d_model * (config.streams + (0 if checkpointing else 5))
        return logits + per_block * (config.depth + config.mtp_modules)

    def resized(self, shape: ExpertShape) -> Self:
        return replace(self, config=self.config.model_copy(update=shape.model_dump()))

    def upcycled(self, num_experts: int, top_k: int, split: int) -> Self:
        if self.config.activation == "polynorm" and split > 1:
            raise ValueError("--split cannot cut a PolyNorm FFN, which normalises over all its hidden units")
        d_hidden = slice_width(self.config.d_dense, split)
        sizes = {"num_experts": num_experts, "top_k": top_k, "d_hidden": d_hidden}
        router = {"router": "top_k", "router_options": {"renormalize": True}}
        plain = {"dense_layers": 0, "shared_experts": 0, "latent_norm": False}
        unset = dict.fromkeys(("d_latent", "capacity_factor", "drop_order"))
        return replace(self, config=self.config.model_copy(update={**sizes, **router, **plain, **unset}))

    def route(self, model: nn.Module, tokens: Tensor, mask: Tensor) -> None:
        model(tokens, mask, with_mtp=True)

    def save_all_but_weights(self, folder: Path, model: nn.Module, kept: Kept) -> dict[str, Any]:
        return {"decoder": self.config, "tokenizer": self.tokenizer.saved}

    def export(self, folder: Path, save: Saver) -> Exported:
        from turnout.hf import export
        from turnout.saved.translation import left_out_of, translate

        model, saved = cast(Decoder, self.load()), self.tokenizer.saved
        for names, tensor in saved_tensors(model):
            if isinstance(tensor, PackedWeights):
                put(model, names, tensor.dequantize())
        translation, dtype = translate(model), model.embedding.weight.dtype
        tokenizer = export.new_tokenizer(saved.definition if saved else None, self.tokenizer.end_of_document)
        model.drop_nothing()
        error = export.save_translation(folder, translation, tokenizer, model.float(), dtype)
        return Exported(translation.model_type, error, left_out_of(model.config))

    def run_settings(self) -> dict[str, dict[str, Any]]:
        # The default learning rate is for training from scratch, and would wipe out what was learnt.
        return {"model": self.config.model_dump(), "training": {"learning_rate": 1e-3}}
