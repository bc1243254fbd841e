"""Arguments that mean the same in every command."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from turnout._output import is_gguf

TEXT_HELP = "Files of text, JSON Lines, JSON or parquet, also compressed, or folders. Each is a domain."
DEVICE_HELP = "auto, cpu, or an accelerator such as cuda:0."
DEFAULT_TOKENS = 16_384
FINDINGS_STATUS = 3  # 1 is a failure to run, and 2 a wrong command line
MODEL_HELP = (
    "A folder that Turnout or transformers wrote, a GGUF file, a PEFT adapter, or a Hugging Face name."
)


def folder(out: Path) -> Path:
    if is_gguf(out):
        raise BadParameter("this command writes a folder, which `turnout export` can turn into a GGUF file")
    return out


Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
NewFolder = Annotated[Path, Option(metavar="DIR", callback=folder, help="A new or empty folder.")]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, metavar="N", help="The same seed gives the same result.")]
Offload = Annotated[
    Literal["cpu", "disk"] | None,
    Option(help="Keep the experts on the CPU, whatever --device is, or on disk until they are chosen."),
]
DistillationRate = Annotated[
    float | None,
    Option("--learning-rate", help="Distillation's peak. By default 5e-6, or 1e-3 for Turnout's models."),
]
Texts = Annotated[
    list[Path] | None, Argument(metavar="TEXT", help=f"{TEXT_HELP} By default, Python's own docs and source.")
]
TextField = Annotated[
    str | None,
    Option(metavar="NAME", help='The field of a row that holds its text. By default "text", or a chat.'),
]
Device = Annotated[str, Option(help=DEVICE_HELP)]
SavedDtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    Option("--dtype", help="The dtype of the weights. auto keeps the checkpoint's."),
]
DeviceMap = Annotated[
    str | None,
    Option(metavar="MAP", help="Spread a transformers model over devices, as in --device-map auto."),
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run Python code that comes with a transformers model.")
]
MaxTokens = Annotated[
    int, Option(min=1, metavar="N", help="Tokens to read in all, equally from the start of each TEXT.")
]
EvalTokens = Annotated[int, Option(min=4, metavar="N", help="The held-out tokens to measure on.")]
Context = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The longest sequence. By default 512, or a Turnout run's own."),
]
Out = Annotated[Path | None, Option(metavar="DIR", help="Save the record and report.html in this folder.")]
FailOn = Annotated[
    Literal["info", "warning", "critical"] | None,
    Option(help=f"Exit with status {FINDINGS_STATUS} if a finding has this level or a worse one."),
]
System = Annotated[
    str | None, Option(metavar="TEXT", help="The system prompt. By default the chat template's own, if any.")
]
Temperature = Annotated[float, Option(help="0 always takes the likeliest token.")]
TopP = Annotated[float, Option(help="Nucleus sampling: the probability mass to draw from.")]
TopTokens = Annotated[
    int | None, Option(min=1, metavar="K", help="Draw only from the K likeliest tokens. By default from all.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]


def check_sampling(temperature: float, top_p: float) -> None:
    if not 0 <= temperature < math.inf:
        raise ValueError(f"--temperature must be a finite number of at least 0, got {temperature}")
    if not 0 < top_p <= 1:
        raise ValueError(f"--top-p must be above 0 and at most 1, got {top_p}")


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the flags that the user left out."""
    return {name: value for name, value in flags.items() if value is not None}
