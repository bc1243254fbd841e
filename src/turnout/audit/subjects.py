"""`Subject`: a saved model as an audit runs it."""

from dataclasses import replace
from typing import Any

from jaxtyping import Bool, Int64
from torch import Tensor, nn

from turnout.audit.audit import OwnLoss
from turnout.model.running import device_of
from turnout.observe.layers import find_layers
from turnout.saved.families import TransformersFamily
from turnout.saved.models import Loading
from turnout.saved.tokenizers import ListTokenizer
from turnout.train.loading import open_model


class Subject:
    """It can tokenise before its weights are loaded.

    Attributes:
        opening: the tokens that start every sequence.
        can_pad: whether all that it reports leaves padding out.
        settings: what its record should say about it.
    """

    def __init__(self, name: str, loading: Loading) -> None:
        saved = open_model(name, replace(loading, needs_head=False))
        saved.check_sparse()
        self.name, self.family, self.load, self.settings = name, saved.family, saved.load, saved.run
        tokenizer = ListTokenizer(saved.family.tokenizer)
        self.opening, self.encode, self.decode = tokenizer.opening, tokenizer.encode, tokenizer.decode
        self._pretrained = saved.family.pretrained if isinstance(saved.family, TransformersFamily) else None
        self.can_pad, self._has_own_loss = True, False
        if self._pretrained:
            config = self._pretrained.skeleton.config
            self.can_pad = not config.is_encoder_decoder  # Switch's own loss ignores the mask
            # A model's own loss takes every layer to have the config's sizes.
            self._has_own_loss = self._pretrained.has_own_loss and not saved.changes.experts
            self._top_k = find_layers(self._pretrained.skeleton)[0].top_k
            coefficient = getattr(config.get_text_config(), "router_aux_loss_coef", None)
            if self._has_own_loss and coefficient and not saved.run:
                self.settings = {"coefficient": float(coefficient), "convention": "transformers"}

    def run(
        self, model: nn.Module, tokens: Int64[Tensor, "batch length"], mask: Bool[Tensor, "batch length"]
    ) -> OwnLoss | None:
        tokens, mask = tokens.to(device_of(model)), mask.to(device_of(model))
        if not self._pretrained:
            model(tokens, mask, with_mtp=True)
            return None
        options: dict[str, Any] = {"use_cache": False}
        if self._has_own_loss:
            options["output_router_logits"] = True
        if self._pretrained.accepts("logits_to_keep"):
            options["logits_to_keep"] = 1
        if self._pretrained.skeleton.config.is_encoder_decoder:
            options |= {"decoder_input_ids": tokens, "decoder_attention_mask": mask.long()}
        output = model(input_ids=tokens, attention_mask=mask.long(), **options)
        losses = [output.get(name) for name in ("aux_loss", "encoder_aux_loss", "decoder_aux_loss")]
        reported = [float(loss) for loss in losses if isinstance(loss, Tensor)]
        return OwnLoss(value=sum(reported) / len(reported), even=self._top_k) if reported else None
