"""`turnout export`."""

import json

from turnout.cli import options
from turnout.cli.signals import writing_to


def export(
    model: options.Model,
    out: options.NewFolder,
    dtype: options.SavedDtype = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Save a run, or a model that Turnout has made, so that stock transformers loads it."""
    with writing_to(out, model) as output:
        from turnout.loading import open_model
        from turnout.report.printing import printable
        from turnout.saved import folders
        from turnout.saved.models import Loading

        saved = open_model(model, Loading("cpu", dtype, trust_remote_code=trust_remote_code))
        exported, step = folders.export(saved, output), saved.run.get("step")
    if as_json:
        print(json.dumps({"out": str(out), "step": step} | exported._asdict()))
        return
    what = "it" if step is None else f"step {step:,}"
    print(f"Saved {what} as a {exported.model_type} model in {printable(str(out))}")
    rounded = "" if dtype in ("auto", "float32") else f", once its weights are rounded to {dtype}"
    within = f", to {exported.relative_error:.1e} of their norm" if exported.relative_error else ""
    print(f"transformers loads it, and gives the same logits{rounded}{within}")
    if exported.left_out:
        print(f"Left out: {', '.join(exported.left_out)}")
