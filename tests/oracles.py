"""Other libraries' routing functions. They are slow to import, so each loads when a test first needs it."""

import os
import warnings
from functools import cache
from importlib import import_module


@cache
def _quietly(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # each lists the GPU packages that it misses
        return import_module(name)


def megatron():
    return _quietly("megatron.core.transformer.moe.moe_utils")


def deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    return _quietly("deepspeed.moe.sharded_moe")
