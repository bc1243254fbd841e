"""`LanguageModel` for the models of transformers, with or without a PEFT adapter."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from turnout._sizes import CacheGrowth
from turnout.hf.attention import stock_attention, use_native_attention
from turnout.hf.configs import resized
from turnout.hf.decoding import Decoding
from turnout.hf.internals import build_like, set_attention_implementation
from turnout.hf.kv_cache import measured_growth
from turnout.hf.native.routers import use_float32_router_gradients
from turnout.model.generate import Speculation, TokenChooser
from turnout.model.interface import AttentionShape, LanguageModel, Sampling, Session


class TransformersModel(LanguageModel):
    has_turnout_layers = False

    @property
    def embedding(self) -> nn.Embedding:
        return self.module.get_input_embeddings()

    @property
    def end_tokens(self) -> set[int]:
        ends = self.module.generation_config.eos_token_id  # a chat model may have several
        return set(ends if isinstance(ends, list) else [ends]) - {None}

    def config_json(self) -> str:
        return self.module.config.to_json_string()

    def logits(self, tokens: Tensor, mask: Tensor | None, with_mtp: bool) -> list[Tensor]:
        mask = None if mask is None else mask.long()
        return [self.wrapped(input_ids=tokens, attention_mask=mask, use_cache=False).logits.to(tokens.device)]

    def generate(self, prompts: Tensor, count: int, chooser: TokenChooser) -> None:
        Decoding(self.module).generate(prompts, count, chooser)

    def session(self, sampling: Sampling) -> Session:
        if sampling.drafts:
            raise ValueError("--drafts needs a model that Turnout trained with multi-token prediction")
        return _TransformersSession(self.module, self.device, sampling)

    @contextmanager
    def on_training_kernels(self) -> Iterator[None]:
        use_float32_router_gradients(self.module)  # this can stay on: it changes no forward pass
        switched = use_native_attention(self.module)
        try:
            yield
        finally:
            for config in switched:
                set_attention_implementation(config, stock_attention(config))

    def enable_activation_checkpointing(self) -> None:
        enable = getattr(self.module, "activation_checkpointing_enable", None)  # renamed since 5.17
        (enable or self.module.gradient_checkpointing_enable)({"use_reentrant": False})

    def cache_growth(self, dtype: torch.dtype) -> list[list[CacheGrowth]]:
        return [] if self.module.config.is_encoder_decoder else measured_growth(self.module, dtype)

    def attention_shape(self) -> AttentionShape | None:
        config = self.module.config.get_text_config()
        config = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
        heads, d_model = (getattr(config, name, None) for name in ("num_attention_heads", "hidden_size"))
        if not (isinstance(heads, int) and isinstance(d_model, int)):
            return None
        d_head = getattr(config, "v_head_dim", None) or getattr(config, "head_dim", None) or d_model // heads
        latent = getattr(config, "kv_lora_rank", None)
        return AttentionShape(heads, d_head, latent and latent + getattr(config, "qk_rope_head_dim", 0))

    def hybrid_mixers(self, mambas: list[str]) -> list[tuple[str, int | None, bool]]:
        modules = dict(self.module.named_modules())
        attentions = [
            name
            for name, module in modules.items()
            if type(module).__name__.endswith("Attention") and hasattr(module, "layer_idx")
        ]
        # transformers' KV cache asks the first or the last layer of each kind how much text it has seen.
        inner, mixers = {*mambas[1:-1], *attentions[1:-1]}, {*mambas, *attentions}
        return [(name, module.layer_idx, name in inner) for name, module in modules.items() if name in mixers]

    def rebuilt(self, num_experts: int, top_k: int) -> nn.Module:
        return build_like(self.module, resized(self.module.config, num_experts=num_experts, top_k=top_k))


class _TransformersSession(Session):
    has_limit = True

    def __init__(self, module: Any, device: torch.device, sampling: Sampling) -> None:
        self._decoding, self._device, self._sampling = Decoding(module), device, sampling
        self._generator = torch.Generator().manual_seed(sampling.seed)
        self.speculation = Speculation(0)

    def complete(self, prompt: Sequence[int], count: int, should_stop: Callable[[int], bool]) -> None:
        def stops_at(tokens: Tensor) -> bool:
            self.reused, self.prefilled = self._decoding.reused, len(prompt) - self._decoding.reused
            return should_stop(int(tokens))

        temperature, top_p, top_k = self._sampling.temperature, self._sampling.top_p, self._sampling.top_k
        chooser = TokenChooser(
            self._generator, temperature=temperature, top_p=top_p, top_k=top_k, should_stop=stops_at
        )
        self._decoding.generate(torch.tensor([prompt], device=self._device), count, chooser)
