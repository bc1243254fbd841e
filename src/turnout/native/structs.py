"""The C structs that describe a model to the kernel. csrc/turnout.h says what each field means."""

from ctypes import Structure, c_double, c_int64, c_void_p, sizeof
from struct import Struct
from typing import Any

from turnout._binding import LOW_RANK, WEIGHTS

RawWeights = c_int64 * (WEIGHTS.size // 8)
RawLowRank = c_int64 * (LOW_RANK.size // 8)


def _fields(*groups: tuple[str, Any]) -> list[tuple[str, Any]]:
    return [(name, kind) for names, kind in groups for name in names.split()]


class Vector(Structure):
    _fields_ = _fields(("data", c_void_p), ("dtype", c_int64))


class Norm(Structure):
    _fields_ = _fields(("weight", Vector), ("epsilon", c_double))


class Matrix(Structure):
    _fields_ = _fields(("weights", RawWeights), ("dtype transposed", c_int64), ("lora", RawLowRank))


class Projection(Structure):
    _fields_ = _fields(("matrix", Matrix), ("bias", Vector), ("order", c_void_p))


class Experts(Structure):
    _fields_ = _fields(
        ("count d_hidden activation interleaved", c_int64),
        ("alpha limit", c_double),
        ("w_in w_up w_out", Matrix),
        ("b_in b_out", Vector),
    )


class Router(Structure):
    _fields_ = _fields(
        ("top_k sigmoid renormalize groups top_groups group_top_k", c_int64),
        ("scale", c_double),
        ("projection", Projection),
        ("selection_bias", Vector),
    )


class FeedForward(Structure):
    _fields_ = _fields(("router", Router), ("routed shared", Experts), ("shared_gate", Projection))


class Attention(Structure):
    _fields_ = _fields(
        ("heads kv_heads d_head window norms_each_head", c_int64),
        ("scale clip", c_double),
        ("query key value output", Projection),
        ("query_norm key_norm", Norm),
        ("sinks", Vector),
    )


class Layer(Structure):
    _fields_ = _fields(
        ("attention_norm feed_forward_norm", Norm),
        ("attention", Attention),
        ("feed_forward", FeedForward),
        ("residual_scale", c_double),
    )


# These change with every call, and packing bytes is several times quicker than filling in a Structure.
CACHE, ROUTES = Struct("2P 6q"), Struct("4P")
BLOCK = Struct(f"3q 4P {ROUTES.size}s")
STEP = Struct("8q 8P")
SIZES = {
    "TurnoutLayer": sizeof(Layer),
    "TurnoutLayerState": CACHE.size + ROUTES.size,
    "TurnoutBlock": BLOCK.size,
    "TurnoutStep": STEP.size,
}
