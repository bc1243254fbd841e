"""Generating one answer for `generate` and `chat`: its text as it comes, and then its speed."""

import json
import math
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from turnout._files import is_utf8
from turnout.cli.progress import progress_bar
from turnout.cli.signals import Interrupt, caught_interrupt
from turnout.data.streaming import TextStream
from turnout.data.tokenizers import Tokenizer
from turnout.model.generate import Speculation
from turnout.model.interface import Sampling
from turnout.model.running import language_model
from turnout.report.printing import printable, say
from turnout.saved.models import SavedModel

Stop = Literal["end", "max_tokens", "context", "interrupt"]


@dataclass
class Answer:
    """What a model added to a prompt, and how long it took.

    Attributes:
        tokens: how many it added, without the end token.
        times: the seconds from the start to each token drawn, with the end token. The first is the prefill.
    """

    prompt: str
    echo: str  # what is printed before the completion
    completion: str = ""
    tokens: int = 0
    stop: Stop = "max_tokens"
    prefill_tokens: int = 0
    cached_tokens: int = 0
    times: list[float] = field(default_factory=list)
    speculation: Speculation = field(default_factory=lambda: Speculation(0))

    @property
    def prefill_rate(self) -> float | None:
        return self.prefill_tokens / self.times[0] if self.times else None

    @property
    def decoding_rate(self) -> float | None:
        seconds = self.times[-1] - self.times[0] if self.times else 0
        return (len(self.times) - 1) / seconds if seconds else None

    def as_json(self) -> str:
        tally, rates = self.speculation, ("acceptance_rate", "tokens_per_pass", "expected_tokens_per_pass")
        speculation = vars(tally) | {name: getattr(tally, name) for name in rates} if tally.drafts else None
        result = {
            "prompt": self.prompt,
            "text": self.echo + self.completion,
            "completion": self.completion,
            "tokens": self.tokens,
            "stop": self.stop,
            "prefill_tokens": self.prefill_tokens,
            "cached_tokens": self.cached_tokens,
            "prefill_tokens_per_second": self.prefill_rate,
            "decoding_tokens_per_second": self.decoding_rate,
            "tokens_per_second": self.tokens / self.times[-1] if self.times else 0.0,
            "speculation": speculation,
        }
        return json.dumps(result)

    def summary(self) -> str:
        parts = {"interrupt": ["Interrupted."], "max_tokens": ["Stopped at --max-tokens."]}.get(self.stop, [])
        if rate := self.prefill_rate:
            cached = f", after {self.cached_tokens:,} from the KV cache" if self.cached_tokens else ""
            parts.append(f"Prefill: {_tokens(self.prefill_tokens)} at {rate:,.1f} tokens/s{cached}.")
        if rate := self.decoding_rate:
            parts.append(f"Decoding: {_tokens(self.tokens)} at {rate:,.1f} tokens/s.")
        if (tally := self.speculation).judged:
            parts.append(
                f"\nAcceptance rate {tally.acceptance_rate:.0%} ({tally.accepted:,} of {tally.judged:,} "
                f"drafts): {tally.tokens_per_pass:.2f} tokens per pass "
                f"({tally.expected_tokens_per_pass:.2f} by formula)"
            )
        return " ".join(parts).replace(" \n", "\n")


class Answerer:
    """Loads a model, and prints its answers: streamed, or each as a line of JSON.

    Args:
        end_of_turn: a token that ends an answer, beside those that the model and its tokenizer name.
    """

    def __init__(
        self, saved: SavedModel, sampling: Sampling, max_tokens: int, end_of_turn: int | None, as_json: bool
    ) -> None:
        model = language_model(saved.load_for_inference())
        self._tokenizer: Tokenizer = saved.tokenizer
        self._session = model.session(sampling)
        self._ends: Collection[int | None] = {saved.tokenizer.end_of_document, end_of_turn, *model.end_tokens}
        self._max_tokens, self._as_json = max_tokens, as_json
        self.longest_context = saved.longest_context if self._session.has_limit else None

    def answer(self, prompt: str, tokens: Sequence[int], *, continues: Sequence[int] | None = None) -> Answer:
        """Generate after `tokens` until an end token, a limit or Ctrl-C, and print the result.

        Args:
            continues: the tokens of `prompt` itself, if the answer continues its text and is no reply.
        """
        room = self.longest_context - len(tokens) if self.longest_context else math.inf
        if room <= 0:
            raise ValueError(
                f"the prompt has {len(tokens):,} tokens; the model takes at most {self.longest_context:,}"
            )
        limit: Stop = "context" if room < self._max_tokens else "max_tokens"
        echo = "" if continues is None else prompt
        answer = Answer(prompt, echo, stop=limit, speculation=self._session.speculation)
        count, stream = int(min(room, self._max_tokens)), TextStream(self._tokenizer, continues or ())
        with self._output(answer, count) as write, caught_interrupt() as interrupt:
            self._generate(answer, tokens, count, lambda token: write(stream.add(token)), interrupt)
            write(stream.rest())
        if interrupt.has_come and answer.stop != "end":
            answer.stop = "interrupt"
        if self._as_json:
            print(answer.as_json(), flush=True)
        else:
            print(answer.summary(), file=sys.stderr)
        if answer.stop == "context":
            say(
                "warning",
                f"the text was cut off at {self.longest_context:,} tokens, all that the model takes",
            )
        return answer

    def _generate(
        self,
        answer: Answer,
        prompt: Sequence[int],
        count: int,
        on_token: Callable[[int], None],
        interrupt: Interrupt,
    ) -> None:
        def should_stop(token: int) -> bool:
            # A prefill may be long, so Ctrl-C breaks into it. A decoding step ends first, to keep the cache.
            interrupt.is_deferred = True
            answer.times.append(time.perf_counter() - began)
            answer.prefill_tokens, answer.cached_tokens = self._session.prefilled, self._session.reused
            if token in self._ends:
                answer.stop = "end"
                return True
            answer.tokens += 1
            on_token(token)
            return interrupt.has_come

        began = time.perf_counter()
        self._session.complete(prompt, count, should_stop)

    @contextmanager
    def _output(self, answer: Answer, count: int) -> Iterator[Callable[[str], None]]:
        """Give a function that adds text to the answer, and shows it or a progress bar."""
        if self._as_json:
            with progress_bar() as progress:
                task = progress.add_task("tokens,", total=count)

                def note(text: str) -> None:
                    answer.completion += text
                    progress.update(task, completed=answer.tokens)

                yield note
            return
        has_begun = False  # the prompt is echoed only with the first token, so a failure prints nothing

        def show(text: str) -> None:
            nonlocal has_begun
            answer.completion += text
            print(printable(text if has_begun else answer.echo + text, keep="\n\t"), end="", flush=True)
            has_begun = True

        try:
            yield show
        finally:
            if has_begun:
                print(flush=True)


def check_utf8(name: str, text: str | None) -> None:
    if text and not is_utf8(text):
        raise ValueError(f"{name} is not UTF-8 text")


def _tokens(count: int) -> str:
    return f"{count:,} token{'s' * (count != 1)}"
