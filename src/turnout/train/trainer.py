"""`Trainer`: trains all of a model's weights on windows of text. It touches no files."""

import math
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from turnout._plugins import is_plugin, plugin_class
from turnout.balance.balancer import Balancer
from turnout.data.perplexity import Evaluation, evaluate
from turnout.data.shards import check_tokens
from turnout.kernels.backends import choose_backend
from turnout.layer.experts import ExpertBank
from turnout.model.mtp import mtp_targets
from turnout.model.running import backend_of, language_model, logits_of
from turnout.optim.groups import muon_parameter_groups
from turnout.parallel import expert_parameters
from turnout.surgery.experts import expert_layers
from turnout.train.config import BalanceConfig, RunConfig, TrainingConfig
from turnout.train.data import TrainingData
from turnout.train.optimization import Optimization, check_finite


class Trainer(Optimization):
    def __init__(self, model: Any, config: RunConfig, data: TrainingData) -> None:
        self.config, self.data, training = config, data, config.training
        self.windows = data.windows(config.model.context, training.seed, training.domain_weights)
        self._tokens_per_byte: dict[int, float] = {}
        if training.activation_checkpointing:
            language_model(model).enable_activation_checkpointing()
        for bank in model.modules():
            if isinstance(bank, ExpertBank):
                bank.product_format = None if training.product_format == "none" else training.product_format
        balance = config.balance.model_dump(exclude={"custom_loss", "custom_loss_options"})
        balancer = Balancer(model, **balance) if config.model.moe_layers else None
        super().__init__(model, training, _parameter_groups(model, training), balancer)
        self.custom_loss = _custom_loss(config.balance) if balancer else None
        # The ranks have the same weights already, from the seed or the checkpoint.
        options: dict[str, Any] = {
            "init_sync": False,
            "find_unused_parameters": is_plugin(config.model.router),
        }
        self._replica = DistributedDataParallel(model, **options) if self.ranks.size > 1 else model
        self._forward: Any = torch.compile(self._replica) if training.compile else self._replica

    def close(self) -> None:
        """Release the DDP wrapper. Call it before the process group is destroyed.

        Otherwise DDP may hold the last reference to gloo's group, and deadlock on the GIL when freed.
        """
        self._replica = self._forward = self.model

    def batch(self, step: int) -> Tensor:
        size = self.training.accumulate * self.training.batch_size
        batch = self.windows.batch((step - 1) * size, size)
        # Only a sample of each shard was checked when it was opened.
        check_tokens(int(batch.max()), self.data.tokenizer.vocabulary, "a shard")
        return batch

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
                self.data.validation,
                context=self.config.model.context,
                opening=self.data.tokenizer.opening,
                batch_size=self.config.training.batch_size,
                max_tokens=max_tokens,
            )
        check_finite(validation_loss=result.loss.mean)
        weights = self.config.balance.model_dump(include={"coefficient", "z_coefficient", "convention"})
        return Evaluation(result.domains, result.record.model_copy(update=weights))

    def bits_per_byte(self, loss: float | None, max_tokens: int) -> float | None:
        """Convert the loss of `validate(max_tokens)`, so that models with different tokenizers compare."""
        if loss is None:
            return None
        if max_tokens not in self._tokens_per_byte:
            self._tokens_per_byte[max_tokens] = self.data.tokens_per_byte(
                self.config.model.context, max_tokens
            )
        return loss * self._tokens_per_byte[max_tokens] / math.log(2) or None

    def _gradient_sync(self, enabled: bool) -> AbstractContextManager[None]:
        if isinstance(self._replica, DistributedDataParallel) and not enabled:
            return self._replica.no_sync()
        return nullcontext()

    def _summed_losses(self, batch: Tensor) -> Tensor:
        with self._autocast():
            all_logits = logits_of(self._forward, batch[:, :-1], with_mtp=True)
        losses = [
            F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
            for logits, targets in zip(all_logits, self._targets(batch), strict=True)
        ]
        return torch.stack(losses)

    def _targets(self, batch: Tensor) -> Tensor:
        tokens, targets, modules = batch[:, :-1], batch[:, 1:], self.config.model.mtp_modules
        ahead = mtp_targets(tokens, targets, modules, end_of_document=self.data.tokenizer.end_of_document)
        return torch.cat([targets[None], ahead])

    def _autocast(self) -> torch.autocast:
        enabled = self.config.training.dtype == "bfloat16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled)


def _parameter_groups(model: nn.Module, training: TrainingConfig) -> list[dict[str, Any]]:
    """Group parameters by optimiser, rate and weight decay, and by sharding, which fused AdamW cannot mix."""
    muon_groups = muon_parameter_groups(model) if training.optimizer == "muon" else []
    blocks = {
        one: group["row_blocks"] for group in muon_groups if group["use_muon"] for one in group["params"]
    }
    sharded, embedding = set(expert_parameters(model)), language_model(model).embedding.weight
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        decays = parameter.dim() > 1 and ".polynorm." not in name and ".convolutions." not in name
        scale = training.embedding_rate_scale if parameter is embedding else 1.0
        options = {"weight_decay": training.weight_decay * decays, "rate_scale": scale}
        if parameter in blocks:
            options |= {
                "use_muon": True,
                "row_blocks": blocks[parameter],
                "rate_scale": training.muon_rate_scale,
            }
        elif muon_groups:
            options["use_muon"] = False
        groups[tuple(options.items()), parameter in sharded].append(parameter)
    return [{"params": group, **dict(options)} for (options, _), group in groups.items()]


def _custom_loss(balance: BalanceConfig) -> nn.Module | None:
    if balance.custom_loss is None:
        return None
    try:
        loss = plugin_class(balance.custom_loss)(**balance.custom_loss_options)
    except TypeError as error:
        raise ValueError(f"custom_loss_options does not suit {balance.custom_loss}: {error}") from error
    if loss.state_dict():
        raise ValueError(
            f"{balance.custom_loss} has parameters or buffers, which a run would not train or save"
        )
    return loss
