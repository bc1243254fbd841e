"""`turnout chat`."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Annotated

from typer import Exit, Option

from turnout.cli import options
from turnout.report.printing import printable, say

CLEAR, EXIT = "/clear", "/exit"
_HINT = f"Ctrl-C ends an answer, {CLEAR} starts a new conversation, and {EXIT} or Ctrl-D exits."


def chat(
    model: options.Model,
    system: options.System = None,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens in one answer.")] = 4096,
    temperature: options.Temperature = 0.8,
    top_p: options.TopP = 0.95,
    top_k: options.TopTokens = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    dtype: options.SavedDtype = "auto",
    device_map: options.DeviceMap = None,
    offload: options.Offload = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: Annotated[bool, Option("--json", help="Print each answer as one line of JSON.")] = False,
) -> None:
    r"""Chat with a model, through its chat template.

    Each line of input is a message, and a line that ends in \ goes on in the next. Ctrl-C ends an answer.
    /clear starts a new conversation. /exit, Ctrl-D or the end of the input ends the program.
    """
    options.check_sampling(temperature, top_p)

    from turnout.cli.answers import Answerer, check_utf8
    from turnout.data.conversation import Conversation
    from turnout.loading import open_model
    from turnout.model.interface import Sampling
    from turnout.saved.models import Loading

    check_utf8("--system", system)
    saved = open_model(model, Loading(device, dtype, device_map, trust_remote_code, offload))
    saved.check_causal()
    conversation = Conversation(saved.tokenizer, model, system)
    if is_typed := sys.stdin.isatty():
        print(f"Loading {printable(model)}", file=sys.stderr)
    sampling = Sampling(temperature, top_p, top_k, seed)
    answerer = Answerer(saved, sampling, max_tokens, conversation.end_of_turn, as_json)
    if is_typed:
        print(_HINT, file=sys.stderr)
    has_failed = False
    for message in _messages(is_typed):
        if message.strip() == EXIT:
            break
        if message.strip() == CLEAR:
            conversation.clear()
            continue
        if is_typed and re.fullmatch(r"/[a-z?]+", message.strip()):  # /help, /quit or a slip
            print(_HINT, file=sys.stderr)
            continue
        try:
            check_utf8("the message", message)
            prompt = conversation.prompt_for(message)
            if (longest := answerer.longest_context) and len(prompt) >= longest:
                raise ValueError(
                    f"with this message the conversation has {len(prompt):,} tokens, and the model takes at "
                    f"most {longest:,} with its answer: send a shorter one"
                    + (f", or {CLEAR}" if conversation else "")
                )
            answer = answerer.answer(message, prompt)
        except ValueError as error:  # the message is left out, and the conversation goes on
            say("error", error)
            has_failed = True
            continue
        if answer.tokens or answer.stop != "interrupt":
            conversation.add(message, answer.completion)
    if has_failed and not is_typed:
        raise Exit(1)


def _messages(is_typed: bool) -> Iterator[str]:
    """Yield the messages of standard input. In a terminal, Ctrl-C drops the one that is being typed."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that one bad line does not end the input
    if is_typed:
        with suppress(ImportError):
            import_module("readline")  # gives `input` line editing and a history
    lines: list[str] = []
    has_ended = False
    while not has_ended:
        try:
            lines.append(_line(". " if lines else "> ") if is_typed else input().removesuffix("\r"))
        except EOFError:
            has_ended = True
            print(end="\n" * is_typed, file=sys.stderr)
        except KeyboardInterrupt:
            if not is_typed:
                raise
            print("\nCtrl-D exits.", file=sys.stderr)
            lines.clear()
            continue
        if not has_ended and lines[-1].endswith("\\"):
            lines[-1] = lines[-1][:-1]
            continue
        if (message := "\n".join(lines)).strip():
            yield message
        lines.clear()


def _line(prompt: str) -> str:
    if prompt.startswith(">"):
        print(file=sys.stderr)
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # `input` would write it among the answers
    return input()
