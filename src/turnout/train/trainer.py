"""`Trainer`: trains all of a model's weights on windows of text. It touches no files."""

from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from turnout.balance.balancer import Balancer
from turnout.data.corpus import Corpus
from turnout.data.perplexity import Evaluation, evaluate
from turnout.data.windows import TrainingWindows
from turnout.kernels.backends import choose_backend
from turnout.layer.experts import ExpertBank
from turnout.model.mtp import mtp_targets
from turnout.model.running import backend_of, language_model, logits_of
from turnout.parallel import expert_parameters
from turnout.surgery.experts import expert_layers
from turnout.train.config import RunConfig
from turnout.train.optimization import Optimization, check_finite


class Trainer(Optimization):
    def __init__(self, model: Any, config: RunConfig, corpus: Corpus) -> None:
        self.config, training = config, config.training
        parts, self._validation = corpus.split()
        self.windows = TrainingWindows(parts, config.model.context, training.seed, corpus.opening)
        self._end_of_document, self._opening = corpus.end_of_document, corpus.opening
        if training.activation_checkpointing:
            language_model(model).enable_activation_checkpointing()
        for bank in model.modules():
            if isinstance(bank, ExpertBank):
                bank.product_format = None if training.product_format == "none" else training.product_format
        balancer = Balancer(model, **config.balance.model_dump()) if config.model.moe_layers else None
        super().__init__(model, training, _parameter_groups(model, training.weight_decay), balancer)
        # The ranks have the same weights already, from the seed or the checkpoint.
        self._replica = DistributedDataParallel(model, init_sync=False) if self.ranks.size > 1 else model

    def close(self) -> None:
        """Release the DDP wrapper. Call it before the process group is destroyed.

        Otherwise DDP may hold the last reference to gloo's group, and deadlock on the GIL when freed.
        """
        self._replica = self.model

    def batch(self, step: int) -> Tensor:
        size = self.training.accumulate * self.training.batch_size
        return self.windows.batch((step - 1) * size, size)

    def _tokens_in(self, batch: Tensor) -> int:
        return batch[:, 1:].numel()

    def backend(self) -> str | None:
        """Name the Turnout back end that runs the experts, or return None if none does."""
        model, training = self.config.model, self.config.training
        if (name := backend_of(self.model)) != "auto":
            return name
        scalar = torch.empty((), device=self.device, dtype=getattr(torch, training.dtype))
        tokens = training.batch_size * model.context
        layer = expert_layers(self.model)[0]
        x, w_out = scalar.expand(tokens, layer.bank.w_out.shape[1]), scalar.expand(layer.bank.w_out.shape)
        return choose_backend(x, scalar.long().expand(tokens, layer.top_k), w_out).backend

    def validate(self, max_tokens: int) -> Evaluation:
        with self._autocast():
            result = evaluate(
                self.model,
                self._validation,
                context=self.config.model.context,
                opening=self._opening,
                batch_size=self.config.training.batch_size,
                max_tokens=max_tokens,
            )
        check_finite(validation_loss=result.loss.mean)
        weights = self.config.balance.model_dump(include={"coefficient", "z_coefficient", "convention"})
        return Evaluation(result.domains, result.record.model_copy(update=weights))

    def _gradient_sync(self, enabled: bool) -> AbstractContextManager[None]:
        if isinstance(self._replica, DistributedDataParallel) and not enabled:
            return self._replica.no_sync()
        return nullcontext()

    def _summed_losses(self, batch: Tensor) -> Tensor:
        with self._autocast():
            all_logits = logits_of(self._replica, batch[:, :-1], with_mtp=True)
        losses = [
            F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
            for logits, targets in zip(all_logits, self._targets(batch), strict=True)
        ]
        return torch.stack(losses)

    def _targets(self, batch: Tensor) -> Tensor:
        tokens, targets, modules = batch[:, :-1], batch[:, 1:], self.config.model.mtp_modules
        ahead = mtp_targets(tokens, targets, modules, end_of_document=self._end_of_document)
        return torch.cat([targets[None], ahead])

    def _autocast(self) -> torch.autocast:
        enabled = self.config.training.dtype == "bfloat16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled)


def _parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Group parameters by weight decay (matrices only) and by sharding, which fused AdamW cannot mix."""
    sharded, groups = set(expert_parameters(model)), defaultdict(list)
    for name, parameter in model.named_parameters():
        decays = parameter.dim() > 1 and ".polynorm." not in name
        groups[decays, parameter in sharded].append(parameter)
    return [{"params": group, "weight_decay": weight_decay * decays} for (decays, _), group in groups.items()]
