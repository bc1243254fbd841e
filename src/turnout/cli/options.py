"""Arguments that mean the same in every command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

TEXT_HELP = "Text files, JSON Lines files or folders. Each is a domain."
DEVICE_HELP = "auto, cpu, or an accelerator such as cuda:0."
DEFAULT_TOKENS = 16_384
FINDINGS_STATUS = 3  # 1 is a failure to run, and 2 a wrong command line

Model = Annotated[Path, Argument(metavar="MODEL", help="A folder that `turnout train` wrote.")]
Texts = Annotated[
    list[Path] | None, Argument(metavar="TEXT", help=f"{TEXT_HELP} By default, Python's own docs and source.")
]
Device = Annotated[str, Option(help=DEVICE_HELP)]
Dtype = Annotated[Literal["float32", "bfloat16", "float16"], Option(help="The type of the weights.")]
SavedDtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    Option("--dtype", help="The type of the weights. auto is the checkpoint's."),
]
DeviceMap = Annotated[
    str | None,
    Option(metavar="MAP", help="Spread a transformers model over devices, as in --device-map auto."),
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run Python code that comes with a transformers model.")
]
MaxTokens = Annotated[
    int, Option(min=1, metavar="N", help="The domains share these equally, each from its start.")
]
Context = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The longest sequence. By default 512, or a Turnout run's own."),
]
Out = Annotated[Path | None, Option(metavar="DIR", help="Save the record and report.html in this folder.")]
FailOn = Annotated[
    Literal["info", "warning", "critical"] | None,
    Option(help=f"Exit with status {FINDINGS_STATUS} if a finding has this level or a worse one."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
