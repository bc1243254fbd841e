"""`turnout export`."""

import json
import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from turnout._output import is_gguf
from turnout.cli import options
from turnout.cli.signals import writing_to


def export(
    model: options.Model,
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder, or a new FILE.gguf.")],
    dtype: options.SavedDtype = "auto",
    merge: Annotated[
        bool,
        Option("--merge", help="Merge an adapter into a GGUF file of the whole model, as into a folder."),
    ] = False,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Save a model for stock transformers, or with --out FILE.gguf for llama.cpp and Ollama."""
    with writing_to(out, model) as output:
        from turnout.loading import open_model
        from turnout.report.printing import printable
        from turnout.saved import folders
        from turnout.saved.models import Loading

        saved = open_model(model, Loading("cpu", dtype, trust_remote_code=trust_remote_code))
        is_adapter, step = bool(getattr(saved, "adapter", None)), saved.run.get("step")
        if merge and not is_adapter:
            raise ValueError(f"--merge is for a PEFT adapter, and {model} is a whole model")
        as_adapter = is_adapter and is_gguf(out) and not merge
        export_to = partial(folders.export_gguf, as_adapter=as_adapter) if is_gguf(out) else folders.export
        exported = export_to(saved, output)
    if as_json:
        print(json.dumps({"out": str(out), "step": step} | exported._asdict()))
        return
    if as_adapter:
        print(f"Saved the adapter alone in {printable(str(out))}. --merge would save a whole model")
        command = shlex.join(["llama-cli", "-m", saved.gguf_path or "BASE.gguf", "--lora", str(out)])
        print(f"Run it beside a GGUF file of its base: {printable(command)}")
        return
    what = "it" if step is None else f"step {step:,}"
    print(f"Saved {what} as a {exported.model_type} model in {printable(str(out))}")
    rounded = "" if dtype in ("auto", "float32") else f", once its weights are rounded to {dtype}"
    within = f", to {exported.relative_error:.1e} of their norm" if exported.relative_error else ""
    loader = "Loaded again, it" if is_gguf(out) else "transformers loads it, and"
    print(f"{loader} gives the same logits{rounded}{within}")
    if exported.left_out:
        print(f"Left out: {', '.join(exported.left_out)}")
