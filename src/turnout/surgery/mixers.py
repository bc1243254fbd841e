"""`MixerLayer`: shrink the Mamba state of a hybrid model's sequence mixer, or remove the mixer."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor, nn

from turnout.model.mixer import Mixer, NoMixer
from turnout.model.running import language_model
from turnout.model.tensors import copied, put


class _MambaNames(NamedTuple):
    project: str
    conv: str
    d_state: str
    groups: str
    d_inner: str
    channels: str


# Turnout's Mamba-2, and transformers'. Both project to (gate, x, B, C, dt), and convolve the middle three.
_MAMBAS = (
    _MambaNames("project", "conv", "d_state", "groups", "d_inner", "_channels"),
    _MambaNames("in_proj", "conv1d", "ssm_state_size", "n_groups", "intermediate_size", "conv_dim"),
)


class _Removed(nn.Module):
    """Stands in for a removed transformers mixer. Attention there also returns attention weights."""

    def __init__(self, is_attention: bool) -> None:
        super().__init__()
        self.is_attention = is_attention

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        zeros = torch.zeros_like(hidden_states)
        return (zeros, None) if self.is_attention else zeros


@dataclass(frozen=True, eq=False)
class MixerLayer:
    """An attention or Mamba layer. `index` is its place in the KV cache, or None in an MTP module."""

    name: str
    module: nn.Module
    index: int | None
    is_removable: bool

    @property
    def d_state(self) -> int | None:
        names = _mamba_names(self.module)
        return getattr(self.module, names.d_state) if names else None

    @property
    def groups(self) -> int:
        return self._mamba("groups")

    def install(self, model: nn.Module) -> None:
        model.set_submodule(self.name, self.module)

    def removed(self) -> "MixerLayer":
        mixer = self.module
        module = NoMixer(mixer.d_model) if isinstance(mixer, Mixer) else _Removed(self.d_state is None)
        return replace(self, module=module, is_removable=False)

    def b_and_c(
        self, x: Float[Tensor, "batch length d_model"]
    ) -> Float[Tensor, "batch length 2 groups d_state"]:
        """Compute Mamba's B, which writes to the state, and C, which reads it."""
        conv, d_inner = self._mamba("conv"), self._mamba("d_inner")
        projected = self._mamba("project")(x)[..., 2 * d_inner : d_inner + self._mamba("channels")].mT.float()
        weight = conv.weight[d_inner:].float()
        bias = None if conv.bias is None else conv.bias[d_inner:].float()
        convolved = F.conv1d(F.pad(projected, (weight.shape[-1] - 1, 0)), weight, bias, groups=len(weight))
        return F.silu(convolved).mT.unflatten(-1, (2, self.groups, -1))

    def with_state(self, kept: Int64[Tensor, "groups kept"]) -> "MixerLayer":
        names, d_state, d_inner = _mamba_names(self.module), self.d_state, self._mamba("d_inner")
        if not (names and d_state):
            raise ValueError(f"{self.name} has no Mamba state")
        module, project = copied(self.module), self._mamba("project")
        b_channels = (kept.cpu() + d_state * torch.arange(self.groups)[:, None]).flatten() + d_inner
        channels = torch.cat([torch.arange(d_inner), b_channels, b_channels + self.groups * d_state])
        dt_rows = torch.arange(d_inner + self._mamba("channels"), project.out_features)
        rows = torch.cat([torch.arange(d_inner), d_inner + channels, dt_rows])
        for owner, index in ((names.project, rows), (names.conv, channels)):
            for name, tensor in module.get_submodule(owner).named_parameters():
                put(module, [f"{owner}.{name}"], tensor.detach().index_select(0, index.to(tensor.device)))
        vars(module).update({names.d_state: kept.shape[1], names.channels: len(channels)})
        vars(module.get_submodule(names.project))["out_features"] = len(rows)
        conv_sizes = dict.fromkeys(("in_channels", "out_channels", "groups"), len(channels))
        vars(module.get_submodule(names.conv)).update(conv_sizes)
        return replace(self, module=module)

    def _mamba(self, what: str) -> Any:
        return getattr(self.module, getattr(_mamba_names(self.module), what))


def _mamba_names(module: nn.Module) -> _MambaNames | None:
    return next((names for names in _MAMBAS if all(hasattr(module, name) for name in names)), None)


def is_removed(module: nn.Module) -> bool:
    return isinstance(module, NoMixer | _Removed)


def mixer_layers(model: nn.Module) -> list[MixerLayer]:
    """List the model's mixers. The list is empty unless it has, or had, Mamba-2 layers."""
    modules = dict(model.named_modules())
    mambas = [name for name, module in modules.items() if _mamba_names(module)]
    if not mambas and not any(map(is_removed, modules.values())):
        return []
    mixers = language_model(model).hybrid_mixers(mambas)
    return [MixerLayer(name, modules[name], index, is_removable) for name, index, is_removable in mixers]
