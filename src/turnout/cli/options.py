"""Arguments that mean the same in every command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

TEXT_HELP = "Text files, JSON Lines files or folders. Each is a domain."
DEVICE_HELP = "auto, cpu, or an accelerator such as cuda:0."

Model = Annotated[Path, Argument(metavar="MODEL", help="A folder that `turnout train` wrote.")]
Device = Annotated[str, Option(help=DEVICE_HELP)]
Dtype = Annotated[Literal["float32", "bfloat16", "float16"], Option(help="The type of the weights.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
