"""Random decoder layers for the native step, and what they give in float64, written from the formulas."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from tests.formats.stored import FORMATS, INTEGER_FORMATS, block_values, stored_like
from tests.kernels.problems import relative_error
from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.low_rank import LowRank
from turnout.native import describe, structs
from turnout.native.calls import Choices, Positions, Stack, describe_cache, run_block

EPSILON, ALPHA, LIMIT, GATE_SCALE, RESIDUAL_SCALE = 1e-5, 1.702, 1.5, 2.5, 0.7
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@dataclass(frozen=True)
class Problem:
    batch: int = 2
    length: int = 3
    past: int = 5
    d_model: int = 24
    kv_heads: int = 2
    group: int = 2
    d_head: int = 8
    rotary_pairs: int = 4
    window: int = 0
    qk_norm: str | None = None  # "each" head, or "all" together
    d_hidden: int = 10
    num_experts: int = 4  # none gives a dense FFN
    top_k: int = 2
    activation: str = "swiglu"
    layout: str = "joined"  # of the gate and up rows; or "apart", or "interleaved"
    dtype: torch.dtype = torch.float32
    cache_dtype: torch.dtype = torch.float32
    format: str | None = None
    extras: frozenset = frozenset()


EXTRAS = [
    "padding", "sinks", "clip", "biases", "expert_biases", "transposed", "clamps", "shared", "shared_gate",
    "sigmoid", "renormalize", "selection_bias", "groups", "dictated", "int8", "lora",
]  # fmt: skip


@st.composite
def problems(draw):
    def pick(*values):
        return draw(st.sampled_from(values))

    def size(most):
        return draw(st.integers(1, most))

    format = pick(None, None, pick(*FORMATS))
    unit, extras = block_values(format), {name for name in EXTRAS if pick(False, False, True)}
    d_model, d_hidden = (-(-size(70) // unit) * unit for _ in range(2))
    d_head = pick(size(40), 64, 80, 128) if unit == 1 else unit // 2
    kv_heads, group = size(3), size(9) if unit == 1 else 2
    num_experts = pick(0, size(4), 4, 6)
    extras -= {"transposed"} if format else set()
    extras -= set() if format in INTEGER_FORMATS else {"int8"}
    extras -= set() if num_experts >= 4 and num_experts % 2 == 0 else {"groups"}
    activation = "swiglu" if "clamps" in extras else pick(*ACTIVATIONS)
    return Problem(
        *(size(3), pick(1, 1, size(8), size(70)), pick(0, size(10), size(400)), d_model),
        *(kv_heads, group, d_head, pick(d_head // 2, d_head // 4), pick(0, 0, size(5), size(300))),
        *(pick(None, "each", "all"), d_hidden, num_experts),
        size(max(1, num_experts // 2 if "groups" in extras else num_experts)),
        activation,
        pick("joined", "apart", "interleaved") if ACTIVATIONS[activation].gated else "joined",
        *(pick(*DTYPES), pick(*DTYPES), format, frozenset(extras)),
    )


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * weight


class Layer:
    """One layer's tensors and inputs. `tensors` are all those that the kernel is given."""

    def __init__(self, problem):
        torch.manual_seed(0)
        self.problem, self.tensors = (p := problem), []
        self.has = p.extras.__contains__
        described = structs.Layer(attention=self._attention(), feed_forward=self._feed_forward())
        described.attention_norm, self.attention_norm = self._norm(p.d_model)
        described.feed_forward_norm, self.feed_forward_norm = self._norm(p.d_model)
        described.residual_scale = RESIDUAL_SCALE
        final_norm, self.final_norm = self._norm(p.d_model)
        self.stack = Stack([described], final_norm)

        self.x = torch.randn(p.batch, p.length, p.d_model)
        self.first = max(0, p.past + 1 - p.window) if p.window else 0
        cached = (p.batch, p.kv_heads, p.past + p.length - self.first, p.d_head)
        self.keys, self.values = (self._kept(torch.randn(cached).to(p.cache_dtype)) for _ in "kv")
        angles = 6 * torch.rand(p.batch if self.has("padding") else 1, p.length, p.rotary_pairs)
        mask = None
        if self.has("padding"):  # on the left, and in holes
            places = torch.arange(p.past + p.length)
            mask = (places >= torch.randint(len(places), (p.batch, 1))) & (
                torch.rand(p.batch, len(places)) > 0.1
            )
        self.positions = Positions(p.past, *map(self._kept, (angles.cos(), angles.sin(), mask)))

    def _kept(self, tensor):
        if tensor is not None:
            self.tensors += tensor.stored() if hasattr(tensor, "stored") else [tensor]
        return tensor

    def _vector(self, *shape, present=True):
        values = self._kept(torch.randn(shape).to(self.problem.dtype) / 2) if present else None
        return values, values.double() if present else torch.zeros(shape, dtype=torch.float64)

    def _norm(self, width):
        weight = self._kept((0.5 + torch.rand(width)).to(self.problem.dtype))
        return structs.Norm(describe.vector(weight, width), EPSILON), weight.double()

    def _matrix(self, *shape):
        weights = (torch.randn(shape) * shape[-1] ** -0.5).to(self.problem.dtype)
        if self.problem.format:
            packed, values = stored_like(
                weights, self.problem.format, "int8" if self.has("int8") else "exact"
            )
            return self._kept(packed), values
        return self._kept(weights.mT.contiguous().mT if self.has("transposed") else weights), weights.double()

    def _update(self, count, outputs, inputs):
        """A LoRA adapter, in PEFT's layout or the one for decoding, and what it adds to the weights."""
        if not self.has("lora"):
            return None, torch.zeros(count, outputs, inputs, dtype=torch.float64)
        a, b = torch.randn(count, 3, inputs) * inputs**-0.5, torch.randn(outputs, 3, count).permute(2, 0, 1)
        b = b.mT.contiguous().mT if self.has("biases") else b
        return LowRank(self._kept(a), self._kept(b), 0.2), 0.2 * b.double() @ a.double()

    def _projection(self, outputs, inputs):
        (weights, w), (update, change) = self._matrix(outputs, inputs), self._update(1, outputs, inputs)
        bias, b = self._vector(outputs, present=self.has("biases"))
        return describe.projection(
            weights, bias, outputs, inputs, update
        ), lambda x: x @ (w + change[0]).T + b

    def _attention(self):
        p = self.problem
        heads = p.kv_heads * p.group
        sizes = (heads, p.kv_heads, p.d_head, p.window, p.qk_norm == "each")
        attention = structs.Attention(*sizes, p.d_head**-0.5, LIMIT * self.has("clip"))
        attention.query, self.query = self._projection(heads * p.d_head, p.d_model)
        attention.key, self.key = self._projection(p.kv_heads * p.d_head, p.d_model)
        attention.value, self.value = self._projection(p.kv_heads * p.d_head, p.d_model)
        attention.output, self.output = self._projection(p.d_model, heads * p.d_head)
        self.query_norm = self.key_norm = None
        if p.qk_norm:
            queries, keys = (1, 1) if p.qk_norm == "each" else (heads, p.kv_heads)
            attention.query_norm, self.query_norm = self._norm(queries * p.d_head)
            attention.key_norm, self.key_norm = self._norm(keys * p.d_head)
        sinks, self.sinks = self._vector(heads, present=self.has("sinks"))
        attention.sinks = describe.vector(sinks, heads)
        return attention

    def _experts(self, count):
        """Their description, and a function that gives every expert's output: [experts, tokens, d_model]."""
        p, activation = self.problem, ACTIVATIONS[self.problem.activation]
        width, biased = activation.width(p.d_hidden), self.has("expert_biases")
        if p.layout == "apart":
            w_in, halves = zip(*(self._matrix(count, p.d_hidden, p.d_model) for _ in "gu"), strict=True)
            first = torch.cat(halves, 1)
        else:
            w_in, first = self._matrix(count, width, p.d_model)
        w_out, second = self._matrix(count, p.d_model, p.d_hidden)
        (b_in, b1), (b_out, b2) = (self._vector(count, size, present=biased) for size in (width, p.d_model))
        options = {"activation": p.activation, "d_model": p.d_model, "interleaved": p.layout == "interleaved"}
        options["update_out"], change_out = self._update(count, p.d_model, p.d_hidden)
        if p.layout == "apart" and self.has("shared"):  # as on a dense FFN, whose matrices have one each
            options["update_in"], halves = zip(
                *(self._update(count, p.d_hidden, p.d_model) for _ in "gu"), strict=True
            )
            change_in = torch.cat(halves, 1)
        else:
            options["update_in"], change_in = self._update(count, width, p.d_model)
        first, second = first + change_in, second + change_out
        experts = describe.experts(w_in, w_out, b_in, b_out, **options)
        if self.has("clamps"):
            experts.alpha, experts.limit = ALPHA, LIMIT

        def outputs(x):
            rows = x @ first.mT + b1[:, None]
            if p.layout == "interleaved":
                rows = torch.cat([rows[..., ::2], rows[..., 1::2]], -1)
            if self.has("clamps"):
                gate, up = (
                    rows[..., : p.d_hidden].clamp(max=LIMIT),
                    rows[..., p.d_hidden :].clamp(-LIMIT, LIMIT),
                )
            hidden = gate * (ALPHA * gate).sigmoid() * (up + 1) if self.has("clamps") else activation(rows)
            return hidden @ second.mT + b2[:, None]

        return experts, outputs

    def _feed_forward(self):
        p, block = self.problem, structs.FeedForward()
        self.shared = self.shared_gate = None
        if p.num_experts:
            block.routed, self.routed = self._experts(p.num_experts)
            logits, self.router = self._projection(p.num_experts, p.d_model)
            bias, self.selection_bias = self._vector(p.num_experts, present=self.has("selection_bias"))
            options = {name: self.has(name) for name in ("renormalize", "sigmoid")}
            options |= {"groups": (2, 1, 2)} if self.has("groups") else {}
            options |= {"scale": GATE_SCALE, "selection_bias": bias}
            block.router = describe.router(logits, p.num_experts, p.top_k, **options)
        if self.has("shared") or not p.num_experts:
            block.shared, self.shared = self._experts(1)
            if self.has("shared_gate"):
                block.shared_gate, self.shared_gate = self._projection(1, p.d_model)
        return block

    def new_choices(self):
        p = self.problem
        if not p.num_experts:
            return None
        tokens, generator = p.batch * p.length, torch.Generator().manual_seed(1)
        dictated = torch.rand(tokens, p.num_experts + 1, generator=generator).topk(p.top_k).indices - 1
        choices = self.stack.new_choices(tokens, dictated if self.has("dictated") else None)
        return Choices(*map(self._kept, choices))

    def step(self):
        """Run the kernel, and return the final norm's output and the routing."""
        hidden, choices = self._kept(self.x.clone()), self.new_choices()
        self.stack.run(hidden, self.positions, [describe_cache(self.keys, self.values, self.first)], choices)
        return hidden, choices

    def block(self):
        choices = self.new_choices()
        return run_block(self.stack.layers[0].feed_forward, self._kept(self.x), choices), choices

    def _heads(self, x, norm=None, rotates=True):
        p = self.problem
        x = x if norm is None else rms_norm(x.unflatten(-1, (-1, len(norm))), norm).flatten(-2)
        x = (x.clamp(-LIMIT, LIMIT) if self.has("clip") else x).unflatten(-1, (-1, p.d_head)).transpose(1, 2)
        if not rotates:
            return x
        first, second, rest = x.split([p.rotary_pairs, p.rotary_pairs, p.d_head - 2 * p.rotary_pairs], -1)
        cos, sin = self.positions.cos[:, None], self.positions.sin[:, None]
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def exact_attention(self, x):
        """The output, and the new keys and values."""
        p = self.problem
        new = self._heads(self.key(x), self.key_norm), self._heads(self.value(x), rotates=False)
        keys, values = (
            torch.cat([old[:, :, : -p.length].double(), added], 2).repeat_interleave(p.group, 1)
            for old, added in zip((self.keys, self.values), new, strict=True)
        )
        scores = self._heads(self.query(x), self.query_norm) @ keys.mT * p.d_head**-0.5
        ages = torch.arange(p.past, p.past + p.length)[:, None] - torch.arange(self.first, p.past + p.length)
        seen = (ages >= 0) & (ages < (p.window or torch.inf))
        if self.positions.mask is not None:
            seen = seen & self.positions.mask[:, None, None, self.first :]
        weights = scores.exp() * seen
        total = weights.sum(-1, keepdim=True) + self.sinks.exp()[:, None, None] * self.has("sinks")
        return self.output((weights @ values / total.clamp(min=1e-300)).transpose(1, 2).flatten(2)), new

    def exact_block(self, x, choices, tolerance):
        """The output with the kernel's experts, which must be the best up to `tolerance`."""
        rows, y = x.flatten(0, 1), 0
        if choices:
            logits, chosen = self.router(rows), choices.experts[0]
            assert (choices.logits[0] - logits).abs().max() < tolerance * 10
            scores = logits.sigmoid() if self.has("sigmoid") else logits.softmax(-1)
            if self.has("dictated"):
                assert torch.equal(chosen, choices.dictated[0])
            else:
                self._check_choices(scores + self.selection_bias, chosen, tolerance * 10)
            gates = scores.gather(1, chosen.clamp(min=0)) * (chosen >= 0)
            gates = gates / (gates.sum(-1, keepdim=True) + 1e-20) if self.has("renormalize") else gates
            assert (choices.gates[0] - GATE_SCALE * gates).abs().max() < tolerance * 10
            outputs = self.routed(rows)[chosen, torch.arange(len(rows))[:, None]]
            y = (GATE_SCALE * gates[..., None] * outputs).sum(1)
        if self.shared:
            y = y + self.shared(rows)[0] * (self.shared_gate(rows).sigmoid() if self.shared_gate else 1)
        return y.view(x.shape)

    def _check_choices(self, ranking, chosen, tolerance):
        if self.has("groups"):
            size = ranking.shape[1] // 2
            group, sums = chosen[:, :1] // size, ranking.unflatten(1, (2, size)).topk(2).values.sum(-1)
            assert (sums.max(1, keepdim=True).values - sums.gather(1, group)).max() < 2 * tolerance
            ranking = ranking.where(torch.arange(2 * size) // size == group, -torch.inf)
        assert (chosen.sort().values.diff() > 0).all()
        assert (ranking.topk(chosen.shape[1]).values - ranking.gather(1, chosen)).abs().max() < tolerance

    def _tolerance(self, *dtypes):
        return 4e-2 if self.has("int8") else max(1e-4, *(3 * torch.finfo(dtype).eps for dtype in dtypes))

    def check_step(self):
        p, x, (actual, choices) = self.problem, self.x.double(), self.step()
        tolerance = self._tolerance(p.dtype, p.cache_dtype)
        attended, new = self.exact_attention(rms_norm(x, self.attention_norm))
        x = x + RESIDUAL_SCALE * attended
        x = x + RESIDUAL_SCALE * self.exact_block(rms_norm(x, self.feed_forward_norm), choices, tolerance)
        for cached, exact in zip((self.keys, self.values), new, strict=True):
            assert_close(cached[:, :, -p.length :], exact, tolerance)
        assert_close(actual, rms_norm(x, self.final_norm), tolerance)

    def check_block(self):
        (actual, choices), tolerance = self.block(), self._tolerance(self.problem.dtype)
        assert_close(actual, self.exact_block(self.x.double(), choices, tolerance), tolerance)


def assert_close(actual, expected, tolerance):
    """A handful of sums can cancel by chance, so those are compared with the size of their terms, 1."""
    if expected.numel() < 16:
        assert (actual - expected).abs().max() < 10 * tolerance
    else:
        assert relative_error(actual, expected) < tolerance
