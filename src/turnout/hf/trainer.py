"""A per-layer load-balancing loss for transformers' `Trainer`."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from turnout.balance.balancer import Balancer
from turnout.hf.internals import replaced
from turnout.observe.layers import find_layers
from turnout.observe.watching import watch
from turnout.record.record import Record

if TYPE_CHECKING:
    from transformers import Trainer

_AUX_LOSS_NAMES = ("router_aux_loss_coef", "aux_loss_coef")
_Z_LOSS_NAMES = ("router_z_loss_coef",)


def balance(trainer: "Trainer", *, freeze_routers: bool = False, **options: Any) -> None:
    """Make `trainer` add a `Balancer`'s load-balancing loss in place of the model's own, and log the load.

    The loss is a mean over the real tokens of each optimiser step, however they are split over
    micro-batches and ranks. Call this before `trainer.train()`.

    Args:
        freeze_routers: stop training the routers' weights, and any adapters on them. Routes can still
            change, because the layers below a router change its input.
        options: those of `Balancer`. The selection biases of aux-loss-free balancing stay fixed under PEFT,
            whose adapters would not save them, and with frozen routers unless `bias_update` says otherwise.
    """
    if any(isinstance(callback, _Balancing) for callback in trainer.callback_handler.callbacks):
        raise ValueError("this trainer is already balanced: a second call would add the loss twice")
    if trainer.args.n_gpu > 1:
        raise ValueError("nn.DataParallel cannot be watched: start one process for each GPU, with torchrun")
    model: Any = trainer.model
    balancing = _Balancing(trainer, options, freeze_routers)
    balancing.adopt(model)
    trainer.add_callback(balancing)
    # Wrapping the instance's methods, where a subclass would not, also serves Trainer's own subclasses.
    for name, wrapper in (
        ("get_batch_samples", balancing.weigh_micro_batches),
        ("training_step", balancing.training_step),
        ("compute_loss", balancing.compute_loss),
        ("log", balancing.log),
        ("call_model_init", balancing.call_model_init),
    ):
        original = getattr(trainer, name)
        setattr(trainer, name, update_wrapper(partial(wrapper, original), original))


class _Balancing(TrainerCallback):
    def __init__(self, trainer: Any, options: dict[str, Any], freeze: bool) -> None:
        self._trainer, self._options, self._freeze = trainer, options, freeze
        self._weights: deque[float] = deque()  # of this step's remaining micro-batches
        self._losses: list[Tensor] | None = None  # of the micro-batch that is running
        self._since_log: Record | None = None

    def adopt(self, model: nn.Module) -> None:
        update, is_adapted = self._options.get("bias_update", "auto"), hasattr(model, "peft_config")
        if is_adapted and update in ("sign", "quantile"):
            raise ValueError("a PEFT adapter does not save selection biases, so moving them would be lost")
        if update == "auto" and (is_adapted or self._freeze):
            update = "none"
        self._model, self._balancer = model, Balancer(model, **self._options | {"bias_update": update})
        for layer in find_layers(model) if self._freeze else ():
            layer.router.requires_grad_(False)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.adopt(self._trainer.model)
        self._since_log = None

    def call_model_init(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Set up balancing as soon as `model_init` returns: routers must be frozen before DDP wraps them."""
        self.adopt(model := original(*args, **kwargs))
        return model

    def weigh_micro_batches(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, items = original(*args, **kwargs)
        if batches:
            accelerator = self._trainer.accelerator
            counts = [float(_real_tokens(batch)) for batch in batches]
            tokens = torch.tensor(counts, device=accelerator.device)
            on_mean_rank = accelerator.reduce(tokens.clone(), "mean")  # gradients are averaged over ranks
            # At global scope the loss has already weighted this rank against the others.
            shares = on_mean_rank if self._balancer.scope == "global" else tokens
            self._weights = deque((shares / on_mean_rank.sum().clamp(min=1e-9)).tolist())
        return batches, items

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Add the load-balancing loss at backward, after the trainer has scaled the task loss."""
        accelerator = self._trainer.accelerator
        weight, losses = self._weights.popleft() if self._weights else 1.0, list[Tensor]()
        plain_backward = accelerator.backward

        def backward(loss: Tensor, **options: Any) -> None:
            if not losses:
                name = type(self._trainer).__name__
                raise RuntimeError(f"{name} cannot be balanced: it skips compute_loss")
            plain_backward(loss + weight * torch.stack(losses).mean().to(loss.device), **options)

        with replaced(self, "_losses", losses), replaced(accelerator, "backward", backward):
            return original(*args, **kwargs)

    def compute_loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        names = _AUX_LOSS_NAMES + (_Z_LOSS_NAMES if self._balancer.z_coefficient else ())
        with _zeroed(self._model, names):
            if self._losses is None:  # evaluation
                return original(*args, **kwargs)
            inputs = args[1] if args[1:] else kwargs.get("inputs")
            with watch(self._model, sequence_ids=_packed_sequences(inputs)) as seen:
                result = original(*args, **kwargs)
        seen._skips_reference_passes = True
        self._losses.append(self._balancer.loss(seen))
        return result

    def on_step_end(self, *_: Any, **__: Any) -> None:
        record = self._balancer.step(update=not self._trainer.accelerator.optimizer_step_was_skipped)
        self._since_log = record if self._since_log is None else self._since_log + record

    def log(self, original: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if self._since_log is not None and ("loss" in logs or "train_loss" in logs):
            record, self._since_log = self._since_log, None
            logs |= {
                "moe/score": record.score,
                "moe/max_load": max(layer.max_load for layer in record.layers),
                "moe/unused": sum(layer.unused for layer in record.layers if layer.tokens),
                "moe/dropped_share": record.dropped_share,
                "moe/weighted_loss": record.weighted_loss,
                "moe/z_loss": record.z_loss,
            }
        return original(logs, *args, **kwargs)


def _packed_sequences(batch: object) -> Tensor | None:
    """Give each token of a packed row its sequence id: positions start again with each sequence."""
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    return (positions == 0).cumsum(-1) if isinstance(positions, Tensor) and positions.dim() == 2 else None


def _real_tokens(batch: object) -> int:
    """Count the non-padding tokens. A batch of unknown form counts as 1, so that all such weigh the same."""
    given = batch if isinstance(batch, Mapping) else {}
    if isinstance(mask := given.get("attention_mask"), Tensor) and mask.dim() == 2:
        return int(mask.count_nonzero())
    return tokens.numel() if isinstance(tokens := given.get("input_ids"), Tensor) else 1


@contextmanager
def _zeroed(model: nn.Module, names: tuple[str, ...]) -> Iterator[None]:
    """Zero the model's own loss coefficients only while it runs, so that a saved config keeps them."""
    models = [module for module in model.modules() if "config" in vars(module)]
    holders = {id(holder): holder for module in models for holder in (module, module.config)}
    with ExitStack() as stack:
        for holder in holders.values():
            for name in getattr(holder, "__dict__", {}).keys() & names:
                stack.enter_context(replaced(holder, name, 0.0))
        yield
