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
# The summaries fit on one line of `turnout --help`, where a longer one is cut off.
app.command("train", short_help="Train an MoE language model on your text.")(train.train)
app.command("audit", short_help="Check a model's load balance, and what could be pruned.")(audit.audit)
app.command("chat", short_help="Chat with a model.")(chat.chat)
app.command("generate", short_help="Continue a prompt, or answer it.")(generate.generate)
app.command("finetune", short_help="Fine-tune a model with LoRA, even a 4-bit one.")(finetune.finetune)
app.command("compress", short_help="Shrink a model by pruning and quantising it.")(compress.compress)
app.command("plan", short_help="Say whether a model fits, and how fast it would be.")(plan.plan)
app.command("eval", short_help="Measure a model's perplexity on some text.")(evaluate.evaluate)
app.command("score", short_help="Check the load balance in any framework's router log.")(score.score)
app.command("compare", short_help="Rank training runs, or compare two models' routing.")(compare.compare)
app.command("export", short_help="Save a model for transformers, or as GGUF for llama.cpp.")(export.export)
app.command("upcycle", short_help="Turn a dense model into an MoE.")(upcycle.upcycle)
app.command("distill", short_help="Distil one or several teachers into a student.")(distill.distill)
app.command("report", short_help="Show a folder's results again, and redraw its page.")(report.report)
app.command("info", short_help="Show versions, devices and usable back ends.")(info.info)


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
