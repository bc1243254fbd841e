"""The Hugging Face transformers integration. Importing it registers `experts_implementation="turnout"`."""

try:
    from transformers.integrations.moe import ExpertsInterface
except ModuleNotFoundError as error:
    message = "turnout.hf needs transformers 5.17 or later: install Turnout with its 'hf' extra"
    raise ModuleNotFoundError(message, name=error.name) from error

from turnout.hf.experts import experts_forward
from turnout.hf.trainer import balance
from turnout.layer.linears import speed_up_linears

ExpertsInterface.register("turnout", experts_forward)

__all__ = ["balance", "speed_up_linears"]
