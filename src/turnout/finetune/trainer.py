"""`AdapterTrainer`: trains a PEFT model's adapter on packed rows. It touches no files."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from turnout.balance.balancer import Balancer
from turnout.data.packing import PADDING, Rows, ShuffledRows
from turnout.data.perplexity import Evaluation
from turnout.finetune.measuring import Measurement, measure, summed_loss, watch_real_tokens
from turnout.finetune.recipe import Recipe
from turnout.observe.layers import has_moe_layers
from turnout.observe.watching import Seen
from turnout.train.config import TrainingConfig
from turnout.train.optimization import Optimization, check_finite

_SHARED = {"steps", "batch_size", "accumulate", "learning_rate", "seed", "eval_every", "save_every"}


def schedule_of(recipe: Recipe) -> TrainingConfig:
    sizes = {"eval_tokens": recipe.eval_tokens, "final_eval_tokens": recipe.eval_tokens}
    optimizer = {"beta1": 0.9, "beta2": 0.99, "warmup_steps": min((recipe.steps or 0) // 10, 50)}
    return TrainingConfig.model_validate(recipe.model_dump(include=_SHARED) | sizes | optimizer)


class AdapterTrainer(Optimization):
    """`adapter` holds the trained parameters alone. `validated` is the last full validation."""

    def __init__(self, model: Any, recipe: Recipe, rows: ShuffledRows, validation: Rows) -> None:
        self.rows, self.validation = rows, validation
        self.validated: Measurement | None = None
        trained = {name: weights for name, weights in model.named_parameters() if weights.requires_grad}
        self.adapter = nn.ParameterDict(
            {name.replace(".", "/"): weights for name, weights in trained.items()}
        )
        balancer = None
        if has_moe_layers(model):  # an adapter cannot hold selection biases, so they stay
            balancer = Balancer(model, coefficient=recipe.coefficient, scope="global", bias_update="none")
        groups = [{"params": list(trained.values()), "weight_decay": 0.0}]
        super().__init__(model, schedule_of(recipe), groups, balancer)

    def batch(self, step: int) -> Tensor:
        size = self.training.accumulate * self.training.batch_size
        return self.rows.batch((step - 1) * size, size)

    def validate(self, max_tokens: int) -> Evaluation:
        if max_tokens < self.training.eval_tokens:
            result = measure(self.model, self.validation.sequences.sample(max_tokens).rows(packed=False))
        else:
            result = self.validated = self.validated or measure(self.model, self.validation)
        check_finite(validation_loss=result.loss.mean)
        return Evaluation({"validation": result.loss}, result.record)

    def _targets(self, batch: Tensor) -> Tensor:
        return batch[None, :, 2]

    def _summed_losses(self, batch: Tensor) -> Tensor:
        return summed_loss(self.model, batch)[None]

    def _tokens_in(self, batch: Tensor) -> int:
        return int((batch[:, 0] != PADDING).sum())

    def _watch(self, batch: Tensor) -> AbstractContextManager[Seen]:
        return watch_real_tokens(self.model, batch)

    def _clipped_gradients(self) -> float:
        """Average over the ranks here: DDP refuses a model that is on the CPU and a GPU at once."""
        self.validated = None
        for weights in self.adapter.values() if self.ranks.size > 1 else ():
            local = torch.zeros_like(weights) if weights.grad is None else weights.grad
            weights.grad = self.ranks.sum(local).div_(self.ranks.size)
        return float(nn.utils.clip_grad_norm_(self.adapter.values(), self.training.clip_norm))
