"""All that knows about transformers. Importing it registers `experts_implementation="turnout"`."""

from transformers.integrations.moe import ExpertsInterface

from turnout.hf.experts import experts_forward
from turnout.hf.linears import speed_up_linears
from turnout.hf.training import balance

ExpertsInterface.register("turnout", experts_forward)

__all__ = ["balance", "speed_up_linears"]
