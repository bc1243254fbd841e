"""A per-layer load-balancing loss for transformers' `Trainer`."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from turnout.balance.balancer import Balancer
from turnout.hf.batches import count_tokens, has_flat_mask, packed_sequences, real_tokens
from turnout.hf.internals import replaced
from turnout.observe.layers import find_layers
from turnout.observe.watching import watch
from turnout.record.record import Record

if TYPE_CHECKING:
    from transformers import Trainer

_AUX_LOSS_NAMES = ("router_aux_loss_coef", "aux_loss_coef")
_Z_LOSS_NAMES = ("router_z_loss_coef",)


def balance(trainer: "Trainer", *, freeze_routers: bool = False, **options: Any) -> None:
    """Make `trainer` add a `Balancer`'s load-balancing loss in place of any other, and log the load.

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
        ("prediction_step", balancing.prediction_step),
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
            counts = [float(count_tokens(batch, self._pad_ids())) for batch in batches]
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
        with self._without_own_losses():
            if self._losses is None:  # evaluation
                return original(*args, **kwargs)
            inputs = args[1] if args[1:] else kwargs.get("inputs")
            real = real_tokens(inputs, self._pad_ids())
            sequences = packed_sequences(inputs, real) if self._balancer.scope == "sequence" else None
            # An encoder-decoder's two halves may be equally long by chance.
            is_seq2seq = getattr(getattr(self._model, "config", None), "is_encoder_decoder", False)
            unpadded = None if is_seq2seq or has_flat_mask(inputs) else real
            with watch(self._model, sequence_ids=sequences) as seen:
                result = original(*args, **kwargs)
        seen._unpadded = unpadded
        self._losses.append(self._balancer.loss(seen))
        return result

    def prediction_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._without_own_losses():  # some of TRL's trainers evaluate without compute_loss
            return original(*args, **kwargs)

    @contextmanager
    def _without_own_losses(self) -> Iterator[None]:
        """Zero the other losses' coefficients only while the model runs, so that saved files keep them.

        Models copy theirs from the config, and TRL's trainers from the config or their arguments.
        """
        names = _AUX_LOSS_NAMES + (_Z_LOSS_NAMES if self._balancer.z_coefficient else ())
        models = [module for module in self._model.modules() if "config" in vars(module)]
        configs = [model.config for model in models]
        texts = [getattr(config, "text_config", None) for config in configs]
        holders = {id(one): one for one in (self._trainer, self._trainer.args, *models, *configs, *texts)}
        with ExitStack() as stack:
            for holder in holders.values():
                for name in getattr(holder, "__dict__", {}).keys() & names:
                    stack.enter_context(replaced(holder, name, 0.0))
            yield

    def _pad_ids(self) -> set[int]:
        """The pad tokens of the collator, the tokenizer and the model."""
        collator, processor = self._trainer.data_collator, self._trainer.processing_class
        tokenizers = (getattr(holder, "tokenizer", holder) for holder in (collator, processor))
        ids = (
            getattr(one, "pad_token_id", None) for one in (*tokenizers, getattr(self._model, "config", None))
        )
        return {number for number in ids if isinstance(number, int)}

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
