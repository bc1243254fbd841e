"""`SavedModel`: one interface to a Turnout or transformers model on disk. Opening one reads no weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, get_args

import torch
from jaxtyping import Bool, Int64
from torch import Tensor, nn

from turnout._files import is_utf8
from turnout._output import check_space
from turnout.data.tokenizers import Tokenizer
from turnout.formats.layouts import Activations
from turnout.model.running import use_kernels
from turnout.model.sizes import parameters
from turnout.observe.layers import has_moe_layers
from turnout.saved.devices import devices_for, resolve_device
from turnout.saved.offloading import Offload
from turnout.surgery.changes import Changes, ExpertShape
from turnout.surgery.quantize import set_activations, unsavable_by_transformers

# Fills a model on the meta device with the weights of one of Turnout's own files.
Reader = Callable[[nn.Module, torch.device, Offload | None], None]
# Saves a changed model, and returns it reloaded and checked on the given tokens.
Saver = Callable[["SavedModel", nn.Module, Tensor], nn.Module]
Kept = Mapping[str, Tensor]  # by MoE layer, the parent's index of each expert that pruning has left


@dataclass(frozen=True)
class Loading:
    """Where and in which dtype to load a model."""

    device: str | torch.device = "auto"
    dtype: str | torch.dtype = "auto"
    device_map: str | None = None
    trust_remote_code: bool = False
    offload: Offload | None = None
    needs_head: bool = True  # an audit does without the output head, which comes after all routing
    activations: Activations | None = None  # None for the default of the weights' format

    def __post_init__(self) -> None:
        if self.offload not in (None, *get_args(Offload)):
            raise ValueError(f"unknown offload {self.offload!r}: choose 'cpu', 'disk' or None")
        if self.offload and self.device_map:
            raise ValueError("--offload and --device-map both place the experts: pass one of them")

    @property
    def chosen_device(self) -> torch.device:
        return self.device if isinstance(self.device, torch.device) else resolve_device(self.device)

    @property
    def devices(self) -> list[torch.device]:
        return devices_for(self.chosen_device, self.device_map)

    @property
    def chosen_dtype(self) -> torch.dtype | None:
        if isinstance(self.dtype, torch.dtype):
            return self.dtype
        return None if self.dtype == "auto" else getattr(torch, self.dtype)


class Exported(NamedTuple):
    model_type: str
    relative_error: float  # of the logits, once transformers has loaded it
    left_out: list[str]


@dataclass(frozen=True, kw_only=True)
class SavedModel(ABC):
    """A model's config and tokenizer, and how to load its weights. `turnout.loading.open_model` makes one.

    Attributes:
        dtype: the dtype of the saved weights.
        changes: how pruning and quantising have made it differ from its config.
        read: loads Turnout's weight file. None if the weights are in transformers' files.
        run: if it is a training run, its step and its load-balancing and z-loss coefficients.
        batch_size: the batch size of such a run. Under a capacity limit, the loss depends on it.
    """

    name: str
    loading: Loading
    config: Any
    tokenizer: Tokenizer
    dtype: torch.dtype = torch.float32
    changes: Changes = field(default_factory=Changes)
    read: Reader | None = None
    run: dict[str, Any] = field(default_factory=dict)
    batch_size: int | None = None

    distillation_rate: ClassVar[float]  # the default learning rate when it is distilled into

    def __post_init__(self) -> None:
        if self.read and self.loading.device_map:
            raise ValueError(f"--device-map needs transformers' format, and {self.name} is in Turnout's")
        self.loading.chosen_device  # noqa: B018 (raises if the device is not available)

    @property
    @abstractmethod
    def longest_context(self) -> int | None: ...

    @property
    @abstractmethod
    def usual_context(self) -> int:
        """The default context length in tokens, used if --context is not given."""

    @abstractmethod
    def build(self, dtype: torch.dtype | None = None) -> nn.Module:
        """Build what the config describes, without any `changes`. Its parameters are on the meta device."""

    @abstractmethod
    def resized(self, shape: ExpertShape) -> Self:
        """Return a copy whose config comes closest to giving every MoE layer these expert sizes."""

    @abstractmethod
    def upcycled(self, num_experts: int, top_k: int, split: int) -> Self:
        """Return a copy with an MoE config, whose experts are each 1 / `split` as wide as the dense FFN."""

    @abstractmethod
    def route(
        self, model: nn.Module, tokens: Int64[Tensor, "batch length"], mask: Bool[Tensor, "batch length"]
    ) -> float | None:
        """Run a forward pass through every MoE layer. Return the model's own load-balancing loss, if any."""

    @abstractmethod
    def save_all_but_weights(self, folder: Path, model: nn.Module, kept: Kept) -> dict[str, Any]:
        """Save the config, tokenizer and the like as files, or return them as fields for turnout.json."""

    @abstractmethod
    def export(self, folder: Path, save: Saver) -> Exported:
        """Fill an empty folder for stock transformers. The config must describe the whole model."""

    @abstractmethod
    def run_settings(self) -> dict[str, dict[str, Any]]:
        """Return the config sections with which `train --init-from` starts."""

    def save_stock(self, folder: Path, model: nn.Module, kept: Kept) -> bool:
        """Save a model that matches the config in transformers' format. Return False for a `Decoder`."""
        return False

    def load_stock(self, probe: Int64[Tensor, "batch length"], scratch: Path | None = None) -> nn.Module:
        """Load what `save_stock` wrote, and check that plain transformers runs it. `scratch` maps it."""
        raise NotImplementedError

    @property
    def stored_dtype(self) -> torch.dtype:
        """The dtype that `export` keeps. A GGUF file is loaded in another."""
        return self.dtype

    @property
    def gguf_path(self) -> str | None:
        """The GGUF file that holds its weights, or its base's if it is an adapter. None if there is none."""
        return None

    @property
    @abstractmethod
    def gguf_parent(self) -> Any:
        """What `turnout.gguf.saving.planned` needs to know of it."""

    @property
    def loss_settings(self) -> dict[str, Any]:
        """The load-balancing loss settings that the model was trained with, for a routing record."""
        return self.run

    @property
    def quantized_formats(self) -> list[str]:
        """The formats of its packed weights. It is empty if the model is not quantised."""
        return sorted({weight.format for weight in self.changes.quantized.values()})

    @property
    def masks_padding(self) -> bool:
        """Whether everything that `route` reports ignores padding tokens."""
        return True

    @cached_property
    def structure(self) -> nn.Module:
        """A cached model on the meta device, from `build`. Inspect it, but never change it."""
        return self.build()

    def changed(self, **fields: Any) -> Self:
        """Return a copy with these fields replaced (never `config`), keeping the cached `structure`."""
        copy = replace(self, **fields)
        vars(copy)["structure"] = self.structure
        return copy

    def meta_model(self) -> nn.Module:
        """Build the model as it will load, on the meta device."""
        self.changes.apply(model := self.build(self.loading.chosen_dtype))
        if self.loading.activations is not None:
            set_activations(model, self.loading.activations)
        return model

    def trainable_meta_model(self) -> nn.Module:
        """Build the model in float32 on the meta device, to be trained."""
        self.changes.apply(model := self.build(torch.float32))
        return model

    def parameters_per_rank(self, ranks: int) -> int:
        """Count the parameters on each of `ranks` expert-parallel ranks."""
        return parameters(self.structure)

    def activations_per_token(self, checkpointing: bool) -> int:
        """Return a lower bound on the activation values per token that are saved for the backward pass."""
        return 0

    def load(self) -> nn.Module:
        """Load the model, in evaluation mode."""
        assert self.read
        if self.loading.offload:
            self.check_sparse()
        self.read(model := self.meta_model(), self.loading.chosen_device, self.loading.offload)
        if self.changes or self.loading.offload:
            use_kernels(unsavable_by_transformers(model) if self.changes else model)
        return model.eval()

    def load_for_inference(self) -> nn.Module:
        """Load the model with all its fast paths attached."""
        from turnout.hf.fast_paths import attach_fast_paths

        model = self.load()
        if self.loading.chosen_device.type == "cpu":
            attach_fast_paths(use_kernels(model))
        return model

    def load_for_changing(self) -> nn.Module:
        """Load the model with any adapter merged in, and all its weights in memory."""
        return self.load()

    def load_mapped(self, scratch: Path) -> nn.Module:
        """Like `load_for_changing`, but with the large tensors memory-mapped, so that it may exceed the RAM.

        Those that cannot be used where they lie go into temporary files in the folder `scratch`.
        """
        return self.load_for_changing()

    def scratch_bytes(self) -> int:
        """Count the bytes of the temporary files that `load_mapped` writes."""
        return 0

    def check_output(self, out: Path, weight_bytes: int) -> None:
        """Raise if a model made from this one, with weights of that size, could not be saved there."""
        check_space(out, weight_bytes)

    def check_context(self, context: int) -> None:
        if (longest := self.longest_context) and context > longest:
            raise ValueError(f"--context is {context:,}, but {self.name} takes at most {longest:,}")
        if context <= (opening := len(self.tokenizer.opening)):
            raise ValueError(f"--context must be more than {opening}, the number of start (BOS) tokens")

    def check_sparse(self) -> None:
        if not has_moe_layers(self.structure):
            family = f"{getattr(self.config, 'model_type', '')} model".lstrip()
            raise ValueError(f"{self.name} is a dense {family}: it has no MoE layers")

    def check_unquantized(self) -> None:
        if self.quantized_formats:
            raise ValueError(
                f"{self.name} is quantised and cannot change: start from the unquantised model, or unpack "
                "this one with `turnout export --dtype bfloat16`. `compress` takes it with --out FILE.gguf"
            )

    def check_causal(self) -> None:  # noqa: B027
        """Raise unless it is a causal language model."""


def check_utf8(path: str | Path) -> None:
    if not is_utf8(path):
        raise ValueError(f"the path {path} is not UTF-8, which transformers needs: rename that folder")


def slice_width(width: int, split: int) -> int:
    if width % split:
        raise ValueError(f"--split {split} does not divide the FFN's {width} hidden units")
    return width // split
