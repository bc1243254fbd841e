"""The `turnout` entry point: it registers the commands, and prints errors and warnings as one line."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from turnout._version import __version__
from turnout.cli import (
    audit,
    chat,
    compare,
    compress,
    distill,
    evaluate,
    export,
    finetune,
    generate,
    info,
    plan,
    report,
    score,
    train,
    upcycle,
)
from turnout.cli.signals import handlers_restored
from turnout.report.printing import say

TRACEBACK_VARIABLE = "TURNOUT_TRACEBACK"
_HF_EXTRA = ("accelerate", "gguf", "peft", "tokenizers", "transformers")

app = typer.Typer(
    add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
)
app.command("train")(train.train)
app.command("audit")(audit.audit)
app.command("score")(score.score)
app.command("compare")(compare.compare)
app.command("plan")(plan.plan)
app.command("generate")(generate.generate)
app.command("chat")(chat.chat)
app.command("eval")(evaluate.evaluate)
app.command("finetune")(finetune.finetune)
app.command("compress")(compress.compress)
app.command("upcycle")(upcycle.upcycle)
app.command("distill")(distill.distill)
app.command("export")(export.export)
app.command("report")(report.report)
app.command("info")(info.info)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """Train, audit, run, fine-tune or shrink Mixture-of-Experts models, and see where the tokens went."""
    if version:
        print(f"turnout {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


@handlers_restored()
def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. A failure is one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say("warning", message)
            return typer.main.get_command(app).main(arguments, "turnout", standalone_mode=False) or 0
    except typer.TyperException as error:
        say("error", error.format_message())
        return error.exit_code
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        say("error", _cause(error))
        return 1


def _cause(error: Exception) -> str:
    match error:
        case OSError(filename=str(path), strerror=str(reason)):
            return f"{path}: {reason}"
        case ModuleNotFoundError(name=str(name)) if (package := name.partition(".")[0]) in _HF_EXTRA:
            return f"this needs {package}: install Turnout with its 'hf' extra"
        case ValueError() | OSError() | MemoryError() | FloatingPointError() if str(error):
            return str(error)
    return f"{type(error).__name__}: {error} (set {TRACEBACK_VARIABLE}=1 for the traceback)"
