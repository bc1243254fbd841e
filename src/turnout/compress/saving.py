"""Saving a compressed model as a folder or as a GGUF file, and loading it again to check it."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor, nn

from turnout._output import Output, is_gguf
from turnout.model.running import device_of
from turnout.model.tensors import copied, dtype_of
from turnout.saved.devices import is_spread, place_like
from turnout.saved.folders import reload_checked, save_model
from turnout.saved.models import Kept, SavedModel
from turnout.surgery.quantize import set_activations


def saved_and_reloaded(
    source: SavedModel,
    model: nn.Module,
    kept: Kept,
    output: Output,
    probe: Tensor,
    *,
    for_transformers: bool,
    mtp_type: str | None,
) -> nn.Module:
    """Write the output's draft, and return what a user would load from it, memory-mapped and checked."""
    if not is_gguf(output.path):
        save_model(output.draft, source, model, kept=kept, for_transformers=for_transformers)
        output.keep_on_failure()
        return reload_checked(output.draft, source.loading, model, probe, scratch=output.scratch)
    from turnout.gguf.saving import planned
    from turnout.loading import open_model
    from turnout.saved.gguf_export import checked_error

    (plan := planned(source, model, kept=kept, mtp_type=mtp_type)).write(output.draft)
    output.keep_on_failure()
    if plan.left_out:
        warnings.warn(f"the GGUF file leaves out {' and '.join(plan.left_out)}", stacklevel=1)
    device = torch.device("cpu") if is_spread(model) else device_of(model)
    loading = replace(source.loading, dtype=dtype_of(model), device=device, device_map=None)
    reloaded = open_model(str(output.draft), loading).load()
    if is_spread(model):
        place_like(reloaded, model)
    checked_error(_exact(reloaded), _exact(model), source, None)
    return reloaded


def _exact(model: nn.Module) -> nn.Module:
    """Copy a model with exact activations. A GGUF file's are int8, and a freshly rounded model's are not."""
    set_activations(copy := copied(model), "exact")
    return copy
