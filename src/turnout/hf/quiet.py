"""Silences transformers' logs and progress bars, and turns any failure into a one-line ValueError."""

import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from transformers.utils import logging


@contextmanager
def quietly(failure: str) -> Iterator[None]:
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with redirect_stdout(sys.stderr):  # DeepSpeed, if it is installed, greets on standard output
            yield
    except Exception as error:
        reason = " ".join(str(error).strip().split("\n\n")[0].split()) or type(error).__name__
        if isinstance(error, KeyError):  # its text is the key alone
            reason += " is unknown or missing"
        if "Unexpected UTF-8 BOM" in reason:  # its text names no file, and gives advice for programmers
            reason = "one of its JSON files starts with a byte-order mark: save them as plain UTF-8"
        raise ValueError(f"{failure}: {textwrap.shorten(reason, width=300)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
