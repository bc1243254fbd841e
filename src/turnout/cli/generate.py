"""`turnout generate`."""

import signal
from typing import Annotated

from typer import Argument, Exit, Option

from turnout.cli import options


def generate(
    model: options.Model,
    prompt: Annotated[
        str,
        Argument(
            metavar="PROMPT", help='The text to continue, or "" for a new document. With --chat, a message.'
        ),
    ],
    chat: Annotated[
        bool, Option("--chat", help="Answer PROMPT as a user's message, through the chat template.")
    ] = False,
    system: options.System = None,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to add.")] = 256,
    temperature: options.Temperature = 0.8,
    top_p: options.TopP = 0.95,
    top_k: options.TopTokens = None,
    seed: options.Seed = 0,
    drafts: Annotated[
        int | None,
        Option(
            min=0,
            metavar="N",
            help="Speculative decoding: draft N tokens for each pass to verify. By default one for "
            "each multi-token prediction module that the model has. 0 turns it off.",
        ),
    ] = None,
    device: options.Device = "auto",
    dtype: options.SavedDtype = "auto",
    device_map: options.DeviceMap = None,
    offload: options.Offload = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Continue a prompt, or answer it. It stops at the end of a document or turn, or after --max-tokens."""
    options.check_sampling(temperature, top_p)
    if system is not None and not chat:
        raise ValueError("--system needs --chat, since only a chat template has a place for it")

    from turnout.cli.answers import Answerer, check_utf8
    from turnout.data.conversation import Conversation
    from turnout.loading import open_model
    from turnout.model.interface import Sampling
    from turnout.saved.models import Loading

    check_utf8("the prompt", prompt)
    check_utf8("--system", system)
    saved = open_model(model, Loading(device, dtype, device_map, trust_remote_code, offload))
    saved.check_causal()
    if chat:
        conversation = Conversation(saved.tokenizer, model, system)
        given, tokens, end_of_turn = None, conversation.prompt_for(prompt), conversation.end_of_turn
    else:
        given, end_of_turn = saved.tokenizer.encode(prompt).tolist(), None
        tokens = [*saved.tokenizer.opening, *given] or [saved.tokenizer.end_of_document]
    sampling = Sampling(temperature, top_p, top_k, seed, drafts)
    answer = Answerer(saved, sampling, max_tokens, end_of_turn, as_json).answer(
        prompt, tokens, continues=given
    )
    if answer.stop == "interrupt":
        raise Exit(128 + signal.SIGINT)
