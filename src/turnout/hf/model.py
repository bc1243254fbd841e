"""`LanguageModel` for the models of transformers, with or without a PEFT adapter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessor, StoppingCriteria

from turnout._sizes import CacheGrowth
from turnout.hf.configs import resized
from turnout.hf.internals import build_like, replaced, stopping_at_once
from turnout.hf.kv_cache import measured_growth
from turnout.model.generate import Speculation, TokenChooser
from turnout.model.interface import AttentionShape, Completion, LanguageModel


class TransformersModel(LanguageModel):
    has_turnout_layers = False

    @property
    def embedding(self) -> nn.Embedding:
        return self.module.get_input_embeddings()

    def config_json(self) -> str:
        return self.module.config.to_json_string()

    def logits(self, tokens: Tensor, mask: Tensor | None, with_mtp: bool) -> list[Tensor]:
        mask = None if mask is None else mask.long()
        return [self.wrapped(input_ids=tokens, attention_mask=mask, use_cache=False).logits.to(tokens.device)]

    def generate(self, prompts: Tensor, count: int, chooser: TokenChooser) -> None:
        """Decode with transformers' `generate`, which knows each family's KV cache."""
        plain = GenerationConfig(max_new_tokens=count, do_sample=False, use_cache=True)
        model = self.module.get_base_model() if hasattr(self.module, "peft_config") else self.module
        # The model's own settings would fill in any that are left out, such as a penalty or an end token.
        # In transformers 5.17 its own load-balancing loss fails beside a KV cache.
        config = model.config.get_text_config()
        with (
            replaced(model, "generation_config", plain),
            replaced(config, "output_router_logits", False),
            stopping_at_once(),
        ):
            hooks = {"logits_processor": [_Choosing(chooser)], "stopping_criteria": [_Stopping(chooser)]}
            model.generate(prompts, attention_mask=torch.ones_like(prompts), **hooks)

    def complete(self, prompt: Sequence[int], settings: Completion) -> tuple[list[int], Speculation]:
        context, count = settings.longest_context, settings.max_tokens
        if settings.drafts:
            raise ValueError("--drafts needs a model that Turnout trained with multi-token prediction")
        if context and len(prompt) >= context:
            raise ValueError(f"the prompt has {len(prompt):,} tokens; the model takes at most {context:,}")
        model_ends = self.module.generation_config.eos_token_id  # a chat model may have several
        ends = {settings.end_token, *(model_ends if isinstance(model_ends, list) else [model_ends])}

        def is_end(token: Tensor) -> bool:
            settings.on_token()
            return int(token) in ends

        generator = torch.Generator().manual_seed(settings.seed)
        chooser = TokenChooser(
            generator, temperature=settings.temperature, top_p=settings.top_p, should_stop=is_end
        )
        count = min(count, context - len(prompt)) if context else count
        self.generate(torch.tensor([prompt], device=self.device), count, chooser)
        return [int(token) for token in chooser.columns], Speculation(0)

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


class _Choosing(LogitsProcessor):
    def __init__(self, chooser: TokenChooser) -> None:
        self._chooser = chooser

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return torch.zeros_like(scores).scatter_(1, self._chooser(scores), 1)


class _Stopping(StoppingCriteria):
    def __init__(self, chooser: TokenChooser) -> None:
        self._chooser = chooser

    def __call__(self, input_ids: Any, *_: Any, **__: Any) -> Any:
        return torch.full((len(input_ids),), self._chooser.has_stopped, device=input_ids.device)
