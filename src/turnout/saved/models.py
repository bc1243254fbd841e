"""`SavedModel`: a model that has been opened, and whose weights have not yet been read."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from turnout.formats.layouts import Activations, check_activations
from turnout.observe.layers import has_moe_layers
from turnout.saved.devices import resolve_device
from turnout.saved.families import Family, TransformersFamily
from turnout.saved.offloading import MappedFile, Offload, run_experts_on_cpu, stacked_names
from turnout.surgery.changes import Changes
from turnout.surgery.experts import expert_layers
from turnout.surgery.quantizing import on_kernels, set_activations, unsavable_by_transformers
from turnout.surgery.tensors import put


@dataclass(frozen=True)
class Loading:
    device: str | torch.device = "auto"
    dtype: str | torch.dtype = "auto"
    device_map: str | None = None
    trust_remote_code: bool = False
    offload: Offload | None = None
    needs_head: bool = True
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
    def chosen_dtype(self) -> torch.dtype | None:
        if isinstance(self.dtype, torch.dtype):
            return self.dtype
        return None if self.dtype == "auto" else getattr(torch, self.dtype)


Reader = Callable[[nn.Module, torch.device, Offload | None], None]  # it fills a skeleton


@dataclass(frozen=True)
class SavedModel:
    """
    Attributes:
        read: None for transformers' own files, which transformers reads.
        run: of a run, its step and the coefficients that it was trained with.
        batch_size: of a run. Under a capacity, the loss depends on it.
    """

    name: str
    family: Family
    loading: Loading
    changes: Changes = field(default_factory=Changes)
    read: Reader | None = None
    run: dict[str, Any] = field(default_factory=dict)
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if self.read and self.loading.device_map:
            raise ValueError(f"--device-map is for transformers' own files, and Turnout wrote {self.name}")
        self.loading.chosen_device  # noqa: B018
        if self.loading.activations is not None:
            check_activations(
                self.loading.activations, [form.format for form in self.changes.quantized.values()]
            )

    def skeleton(self) -> nn.Module:
        skeleton = self.family.skeleton(self.loading.chosen_dtype)
        self.changes.apply(skeleton)
        if self.loading.activations is not None:
            set_activations(skeleton, self.loading.activations)
        return skeleton

    def check_sparse(self) -> None:
        if not has_moe_layers(self.family.skeleton()):
            kind = f"{self.family.config.model_type} " if isinstance(self.family, TransformersFamily) else ""
            raise ValueError(f"{self.name} is a dense {kind}model: it has no MoE layers")

    def check_wide(self) -> None:
        if self.changes.quantized:
            raise ValueError(
                f"{self.name} is quantised, so its weights cannot change: start from the wide model"
            )

    def check_causal(self) -> None:
        if isinstance(self.family, TransformersFamily) and not self.family.pretrained.is_causal:
            kind = self.family.config.model_type
            raise ValueError(f"{self.name} does not continue text: this {kind} is no causal language model")

    def load(self) -> nn.Module:
        """In evaluation mode."""
        model = self._load()
        if hasattr(model, "peft_config") and not (self.changes.quantized or self.loading.offload):
            _merge_into_experts(model)
        return model

    def _load(self) -> nn.Module:
        device, offload, family = self.loading.chosen_device, self.loading.offload, self.family
        if offload:
            self.check_sparse()
        if self.read:
            self.read(model := self.skeleton(), device, offload)
        else:
            assert isinstance(family, TransformersFamily)
            if offload:
                model = self._load_offloaded(family)
            else:
                model = family.pretrained.load(device, self.loading.chosen_dtype, self.loading.device_map)
        if self.changes or offload or (isinstance(family, TransformersFamily) and _is_on_cpu(model)):
            on_kernels(unsavable_by_transformers(model) if self.changes else model)
        return (family.pretrained.adapted(model) if isinstance(family, TransformersFamily) else model).eval()

    def load_for_changing(self) -> nn.Module:
        """With any adapter merged in."""
        model: Any = self._load()
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError(f"--device-map left part of {self.name} on disk, where it cannot be changed")
        if hasattr(model, "peft_config"):
            self.check_wide()
        return model.merge_and_unload().requires_grad_() if hasattr(model, "peft_config") else model

    def _load_offloaded(self, family: TransformersFamily) -> nn.Module:
        """Experts that transformers must convert get a file of their own. It lasts while it is mapped."""
        from huggingface_hub import cached_assets_path  # the system's temporary folder may be memory

        skeleton, loading = family.skeleton(), self.loading
        banks = [f"{layer.name}.experts" for layer in expert_layers(skeleton)]
        with tempfile.TemporaryDirectory(dir=cached_assets_path("turnout")) as scratch:
            model, places = family.pretrained.load_without(
                banks, Path(scratch), loading.chosen_device, loading.chosen_dtype
            )
            files = {path: MappedFile(path) for path, _ in set(places.values())}
        on_disk = stacked_names(skeleton) if loading.offload == "disk" else []
        for name, (path, key) in places.items():
            tensor = files[path].tensor(key)
            put(model, [name], tensor if name in on_disk else tensor.clone())
        run_experts_on_cpu(model, {name: files[places[name][0]] for name in on_disk})
        return model


def _merge_into_experts(adapted: nn.Module) -> None:
    """PEFT would build the same sums of all experts in every pass, which takes seconds for each token."""
    from peft.tuners.lora import ParamWrapper

    for wrapper in adapted.modules():
        if isinstance(wrapper, ParamWrapper) and not wrapper.get_param().is_meta:
            wrapper.merge()


def _is_on_cpu(model: nn.Module) -> bool:
    return all(parameter.is_cpu for parameter in model.parameters())
