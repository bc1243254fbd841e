import gc
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from tests.routers import Stack, assert_same_gradients, gradients, steered, two_way
from turnout import Balancer, MoE, watch


class Host(nn.Module):
    """Like most models, it flattens its tokens and tells its layers nothing of padding."""

    def __init__(self):
        super().__init__()
        self.ffn = steered()

    def forward(self, x, attention_mask=None):
        return self.ffn(x.flatten(0, 1))


ROWS = torch.stack([two_way(0.9, 0.9, 0.2), two_way(0.1, 0.8, 0.3)])
MASK = torch.tensor([[1, 1, 0], [0, 1, 1]])


def counts(seen):
    return [layer.counts for layer in seen.record().layers]


def test_the_record_describes_what_ran():
    layer = steered()
    with watch(layer) as seen:
        layer(two_way(0.51, 0.51))
        layer(two_way(0.51, 0.01))
    (record,) = seen.record().layers
    assert (record.tokens, record.counts, record.kept, record.max_load) == (4, [3, 1], [3, 1], 1.5)
    assert (record.score, *record.mean_probs) == pytest.approx((0.885, 0.385, 0.615))
    assert [routing.experts.tolist() for routing in seen.routings["moe"]] == [[[0], [0]], [[0], [1]]]


def test_nested_watches_see_their_own_blocks():
    layer = steered()
    with watch(layer) as outer:
        layer(two_way(0.9))
        with watch(layer) as inner:
            layer(two_way(0.1, 0.1))
        layer(two_way(0.9))
    layer(two_way(0.9))
    assert (counts(outer), counts(inner)) == ([[2, 2]], [[0, 2]])


def test_nothing_outlives_a_watch_even_after_an_error():
    layer, references = steered(), []

    def fail():
        with watch(layer) as seen:
            layer(two_way(0.9))
            references.append(weakref.ref(seen.routings["moe"][0]))
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    gc.collect()
    assert references[0]() is None
    assert not layer._tap.is_open


def test_each_call_uses_its_own_attention_mask():
    host = Host()
    with watch(host) as seen:
        host(ROWS, MASK)
        assert counts(seen) == [[3, 1]]
        host(ROWS)
        assert counts(seen) == [[6, 4]]
        host(ROWS[:, -1:], attention_mask=MASK)  # decoding: the mask covers cached tokens too
        assert counts(seen) == [[6, 5]]


def test_a_given_mask_wins_and_other_forms_are_refused():
    host, additive = Host(), torch.zeros(2, 1, 3, 3)
    with watch(host, mask=MASK.bool()) as seen:
        host(ROWS, additive)
    assert counts(seen) == [[3, 1]]
    with watch(host) as seen:
        host(ROWS, additive)
    with pytest.raises(ValueError, match=r"not torch.float32 \[2, 1, 3, 3\]"):
        seen.record()
    with watch(host, mask=torch.ones(5, dtype=torch.bool)) as seen:
        host(ROWS)
    with pytest.raises(ValueError, match=r"the mask is \[5\]"):
        seen.record()


@pytest.mark.parametrize(
    "part",
    [lambda x: x[:1], lambda x: x[:, :1], lambda x: x[MASK.bool()]],
    ids=["rows", "columns", "unpadded"],
)
def test_a_mask_is_never_cut_to_fit_tokens_that_it_does_not_describe(part):
    class Splitter(Host):
        def forward(self, x, attention_mask=None):
            return self.ffn(part(x).reshape(-1, 2))

    host = Splitter()
    for mask, name in ((None, "attention_mask"), (MASK.bool(), "mask")):
        with watch(host, mask) as seen:
            host(ROWS, MASK)
        with pytest.raises(ValueError, match=rf"the {name} is \[2, 3\], but a layer routed"):
            seen.record()


@pytest.mark.parametrize("attention_mask", [1 - MASK, torch.zeros(2, 1, 3, 3)])
def test_a_layer_with_its_own_mask_ignores_the_attention_mask(attention_mask):
    class Translator(Host):
        def forward(self, x, attention_mask):
            return self.ffn(x, MASK.bool())

    host = Translator()
    with watch(host) as seen:
        host(ROWS, attention_mask)
    assert counts(seen) == [[3, 1]]


def test_an_attention_mask_is_found_among_keyword_arguments():
    class Wrapper(Host):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    host = Wrapper()
    with watch(host) as seen:
        host(ROWS, attention_mask=MASK)
    assert counts(seen) == [[3, 1]]


@pytest.mark.parametrize("given_to", ["layer", "model", "watch"])
def test_the_caller_may_reuse_its_mask_buffer(given_to):
    host, mask = Host(), MASK.bool()
    with watch(host, mask if given_to == "watch" else None) as seen:
        host.ffn(ROWS, mask) if given_to == "layer" else host(ROWS, mask)
    mask.fill_(True)
    (record,) = seen.record().layers
    assert (record.tokens, record.counts) == (4, [3, 1])


def test_seeing_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"Linear holds no MoE"), watch(nn.Linear(2, 2)):
        pass
    with watch(Stack()) as seen:
        pass
    with pytest.raises(RuntimeError, match="saw no MoE layer run"):
        seen.record()


def test_a_model_compiled_first_is_watched_with_one_more_compilation(fresh_compiler):
    model, counter = Stack(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    compiled(torch.randn(9, 8))
    balancer = Balancer(compiled)
    for _ in range(4):
        x = torch.randn(9, 8)
        with watch(compiled) as seen:
            compiled(x)
        balancer.loss(seen).backward()
        with watch(model) as expected:
            model(x)
        assert [layer.counts for layer in balancer.step().layers] == counts(expected)
    assert list(seen.routings) == ["layers.0", "layers.1"]
    assert counter.frame_count == 2


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_host_keeps_its_mask_and_does_not_recompile(fresh_compiler, in_place):
    host, counter = Host(), CompileCounterWithBackend("aot_eager")
    if in_place:
        host.compile(fullgraph=True, backend=counter)
    else:
        host = torch.compile(host, fullgraph=True, backend=counter)
    host(ROWS, MASK)
    for calls in (1, 1, 2, 3, 4):
        with watch(host) as seen:
            for _ in range(calls):
                host(ROWS, MASK)
        assert counts(seen) == [[3 * calls, calls]]
    assert counter.frame_count <= 3


def test_a_compiled_layer_in_a_checkpoint_gets_true_gradients_or_an_error(fresh_compiler):
    layer, x = MoE(8, 6, 4, 2), torch.randn(9, 8, requires_grad=True)
    # As in Inductor, this partitioner makes the watched graph save other tensors than the unwatched one.
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager_decomp_partition")
    layer(x).square().sum().backward()
    expected = gradients(layer)
    layer.zero_grad()
    with watch(layer) as seen:
        checkpoint(compiled, x, use_reentrant=False).square().sum().backward()
    assert_same_gradients(gradients(layer), expected)
    assert seen.record().layers[0].tokens == 9

    with watch(layer):
        loss = checkpoint(compiled, x, use_reentrant=False).square().sum()
    with pytest.raises(RuntimeError, match=r"call backward\(\) inside"):
        loss.backward()
