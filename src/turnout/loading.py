"""Loading a model from a training run, a folder of Turnout or transformers, a GGUF file or the Hub."""

from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch

from turnout._folder import Folder
from turnout._output import is_gguf
from turnout.formats.layouts import Activations, check_activations
from turnout.saved.folders import open_folder, open_gguf
from turnout.saved.models import Loading, SavedModel
from turnout.saved.offloading import Offload
from turnout.saved.tokenizers import ListTokenizer
from turnout.train.checkpoint import Checkpoint


def open_model(name: str, loading: Loading) -> SavedModel:
    if is_gguf(name):
        return open_gguf(name, loading)
    if Folder(Path(name)).checkpoint.exists():
        return Checkpoint.open(Path(name)).saved_model(name, loading)
    return open_folder(name, loading)


def load(
    model: str | PathLike[str],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    offload: Offload | None = None,
    trust_remote_code: bool = False,
    activations: Activations | None = None,
) -> Any:
    """Load a saved model in evaluation mode, as a `turnout.model.Decoder` or a transformers model.

    Args:
        model: a folder that Turnout or transformers wrote, a GGUF file, or a Hugging Face name.
        device: where the model runs. "auto" picks the accelerator, if there is one.
        dtype: by default that of the saved weights, and float32 for a GGUF file. Quantised weights stay
            packed whatever it is.
        offload: with "cpu" the routed experts stay and run on the CPU, whatever the `device`. With
            "disk" they also stay in their file, and are read only when they are chosen.
        trust_remote_code: run Python code that comes with a transformers model.
        activations: with "int8" the CPU kernel quantises the inputs of int8 and int4 weights, and runs
            integer GEMMs (W8A8, W4A8). By default Turnout's own formats take "exact", unquantised inputs,
            and a GGUF file takes "int8", as in llama.cpp.
    """
    if not (dtype is None or isinstance(dtype, torch.dtype)):
        raise TypeError(f"dtype must be a torch.dtype, such as torch.bfloat16, or None, got {dtype!r}")
    place = "auto" if device == "auto" else torch.device(device)
    loading = Loading(place, dtype or "auto", None, trust_remote_code, offload, activations=activations)
    saved = open_model(fspath(model), loading)
    if activations is not None:
        check_activations(activations, saved.quantized_formats)
    return saved.load_for_inference()


def load_tokenizer(model: str | PathLike[str], *, trust_remote_code: bool = False) -> ListTokenizer:
    """Load the tokenizer of a saved model, which is named as for `load`.

    `encode(text)` gives a list of tokens, and `decode(tokens)` takes any integers. A sequence should begin
    with the tokens `opening`, and the token `end_of_document` ends a text.
    """
    saved = open_model(fspath(model), Loading("cpu", trust_remote_code=trust_remote_code))
    return ListTokenizer(saved.tokenizer)
