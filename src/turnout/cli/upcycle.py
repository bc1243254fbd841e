"""`turnout upcycle`."""

import json
import warnings
from typing import Annotated

from typer import Option

from turnout.cli import options
from turnout.cli.signals import writing_to


def upcycle(
    model: options.Model,
    out: options.NewFolder,
    experts: Annotated[
        int | None, Option(min=1, metavar="E", help="Experts per layer. By default 8 for each slice.")
    ] = None,
    top_k: Annotated[
        int | None, Option(min=1, metavar="K", help="Experts per token. By default 2 for each slice.")
    ] = None,
    split: Annotated[
        int,
        Option(min=1, metavar="N", help="Cut each FFN into N slices, for finer experts. Saves in float32."),
    ] = 1,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    dtype: options.SavedDtype = "auto",
    device_map: options.DeviceMap = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Turn a dense model into an MoE that starts with the same outputs."""
    # In 16 bits two copies' logits can tie, and a token then takes one slice twice.
    if split > 1 and dtype not in ("auto", "float32"):
        message = f"with --split, in {dtype} a few tokens will not get the dense model's output"
        warnings.warn(message, stacklevel=1)
    dtype = "float32" if split > 1 and dtype == "auto" else dtype
    experts = experts or 8 * split
    if (top_k := top_k or min(2 * split, experts)) == 1:
        message = "with --top-k 1 the gate is always 1, so the task will not train the router"
        warnings.warn(message, stacklevel=1)
    with writing_to(out, model) as output:
        from turnout.compress import upcycle as upcycling
        from turnout.loading import open_model
        from turnout.report.printing import printable
        from turnout.saved.models import Loading

        settings = upcycling.Upcycling(experts, top_k, split, seed)
        dense = open_model(model, Loading(device, dtype, device_map, trust_remote_code))
        upcycled = upcycling.upcycle(dense, settings, output)
    result = {"out": str(out), "num_experts": experts, "top_k": top_k} | upcycled._asdict()
    if as_json:
        print(json.dumps(result))
        return
    what = f"a {result['model_type']} model" if result["model_type"] else "a model"
    print(f"Saved {what} in {printable(str(out))}")
    print("It takes {top_k} of {num_experts} experts".format(**result), end=": ")
    print("{total_parameters:,} parameters, {active_parameters:,} active".format(**result))
    print(f"It gives the dense model's logits to {upcycled.relative_error:.1e} of their norm")
    print("Its experts are copies until they are trained: pass it to `turnout train --init-from`")
