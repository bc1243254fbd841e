"""What travels between the ranks, and when."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.parallel.models import mesh_of, whole
from turnout import MoE, parallel, watch


@contextmanager
def logged(events):
    """Each exchange of rows adds its bytes in a row and its rows for each rank, and later "wait"."""
    real = dist.all_to_all_single

    def spy(incoming, outgoing, received=None, sent=None, *rest, **options):
        work = real(incoming, outgoing, received, sent, *rest, **options)
        if work is None:
            return None
        events.append((outgoing.shape[1] * outgoing.itemsize, sent))
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    with mock.patch.object(dist, "all_to_all_single", spy):
        yield


def one_pass(dtype=torch.float32, exchange_format=None, **options):
    torch.manual_seed(0)
    layer, events = MoE(128, 32, 8, 4, **options).to(dtype), []
    parallel.shard(layer, mesh_of((2,)), exchange_format=exchange_format)
    torch.manual_seed(dist.get_rank())
    x = (torch.randn(64, 128) * torch.logspace(-2, 0, 64)[:, None]).to(dtype).requires_grad_()
    if layer.shared is not None:
        layer.shared.register_forward_hook(lambda *_: events.append("shared"))
        layer.shared.w_in.register_hook(lambda _: events.append("shared"))
    with logged(events), watch(layer) as seen:
        y = layer(x)
        y.backward(torch.randn_like(y))
    results = whole({"y": y, "x": x.grad, "w_in": layer.experts.w_in.grad})
    return events, seen.routings["moe"][0].experts, results


def sizes(events):
    return [event for event in events if isinstance(event, tuple)]


def test_a_token_travels_to_a_rank_once(on_ranks):
    for events, experts, _ in on_ranks(2, one_pass):
        visitors = [sum(any(e // 4 == rank for e in row) for row in experts.tolist()) for rank in range(2)]
        assert sizes(events)[0] == (4 * 128, visitors)
        assert sum(visitors) <= experts.numel() / 2


def test_a_latent_layer_sends_the_latent(on_ranks):
    events, *_ = on_ranks(2, one_pass, d_latent=24)[0]
    assert [width for width, _ in sizes(events)] == [96, 16, 16, 96, 96, 16, 96]


def test_shared_experts_run_while_the_exchange_is_in_flight_forward_and_backward(on_ranks):
    events, *_ = on_ranks(2, one_pass, shared_experts=1)[0]
    order = " ".join("send" if isinstance(event, tuple) else event for event in events)
    assert order.count("send shared wait") == 2


def test_mxfp8_sends_0_516_of_bf16s_bytes_in_both_directions(on_ranks):
    plain, narrow = (on_ranks(2, one_pass, torch.bfloat16, name)[0][0] for name in (None, "mxfp8"))
    tokens = [
        [width * sum(sent) for width, sent in sizes(events) if width > 16] for events in (plain, narrow)
    ]
    assert [ours / theirs for theirs, ours in zip(*tokens, strict=True)] == [
        pytest.approx(0.516, abs=5e-4)
    ] * 4


def test_mxfp8_keeps_small_tokens_as_well_as_large_ones(on_ranks):
    exact, rounded = (on_ranks(2, one_pass, torch.float32, name)[0][2] for name in (None, "mxfp8"))
    for name, expected in exact.items():
        errors = (rounded[name] - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
        assert 0.01 < errors.min() <= errors.max() < 0.09, name
