"""The Hugging Face transformers integration. Importing it registers `experts_implementation="turnout"`."""

try:
    import transformers.integrations.moe  # noqa: F401
except ModuleNotFoundError as error:
    message = "turnout.hf needs transformers 5.17 or later: install Turnout with its 'hf' extra"
    raise ModuleNotFoundError(message, name=error.name) from error

from turnout.hf.attention import register_attention
from turnout.hf.experts import register_implementations
from turnout.hf.fast_paths import speed_up
from turnout.hf.trainer import balance
from turnout.layer.linears import speed_up_linears

register_implementations()
register_attention()

__all__ = ["balance", "speed_up", "speed_up_linears"]
