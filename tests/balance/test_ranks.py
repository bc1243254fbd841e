"""`Balancer` under DDP, against one process on all the tokens."""

import pytest
import torch
import torch.distributed as dist

from tests.routers import Stack, assert_same_gradients, gradients
from turnout import Balancer, MoE, watch

SHARES = [[(0, 3), (3, 16)], [(0, 16), (16, 16)], [(0, 16)] * 2, [(0, 16)] * 4]


def one_step(tokens, ranks):
    torch.manual_seed(0)
    model, x = Stack(), torch.randn(16, 8) + 2  # so skewed that some experts are idle on some ranks
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    balancer = Balancer(wrapped, coefficient=0.5, z_coefficient=0.1, scope="global")
    for _ in range(2):  # DDP complains of a missing gradient only at the next step
        model.zero_grad()
        with watch(wrapped) as seen:
            task_loss = wrapped(x[slice(*tokens)]).sum() * 0
        (task_loss + balancer.loss(seen)).backward()
        record = balancer.step()
    return gradients(model), record


def other_balancers(tokens, ranks):
    """The gradients of two steps, and the biases after them."""
    torch.manual_seed(0)
    model, x, results = Stack(), torch.randn(16, 8) + 1, {}
    model.layers = torch.nn.ModuleList(MoE(8, 6, 4, 2, router=name) for name in ("sigmoid", "noisy_top_k"))
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    model.eval()  # the noise would differ between layouts
    for rule, convention in (("sign", "deepspeed"), ("quantile", "transformers")):
        options = {"importance_coefficient": 0.3, "bias_update": rule, "convention": convention}
        balancer = Balancer(wrapped, scope="global", **options)
        noisy = Balancer(model.layers[1], scope="global", coefficient=0, load_coefficient=0.2)
        model.zero_grad()
        with watch(wrapped) as seen:
            task_loss = wrapped(x[slice(*tokens)]).sum() * 0
        (task_loss + balancer.loss(seen) + noisy.loss(seen)).backward()
        balancer.step()
        results |= {f"{rule} {name}": grad for name, grad in gradients(model).items()}
        results[rule] = model.layers[0].router.selection_bias.clone()
    return results


def only_the_first_rank_submits():
    model, rank = Stack(), dist.get_rank()
    balancer = Balancer(model)

    def submit():
        with watch(model) as seen:
            model(torch.randn(5, 8))
        return balancer.loss(seen)

    if rank == 0:
        submit().backward()
    tokens = balancer.step().layers[0].tokens
    if rank == 0:
        submit()
    with pytest.raises(RuntimeError, match="got no gradient"):  # on every rank
        balancer.step()
    return tokens


def on_own_share(shares):
    tokens = shares[dist.get_rank()]
    return *one_step(tokens, len(shares)), other_balancers(tokens, len(shares))


@pytest.mark.parametrize("shares", SHARES, ids=str)
def test_the_layout_changes_neither_gradient_nor_record(on_ranks, shares):
    expected_gradients, expected = one_step((0, 16), ranks=1)
    copies = sum(end - start for start, end in shares) // 16
    for rank_gradients, record, others in on_ranks(len(shares), on_own_share, shares):
        assert_same_gradients(rank_gradients, expected_gradients)
        assert_same_gradients(others, other_balancers((0, 16), 1))
        assert record.layers[1].counts == [copies * count for count in expected.layers[1].counts]
        assert record.weighted_loss == pytest.approx(expected.weighted_loss)


def test_ranks_that_submit_nothing_share_the_record_and_the_errors(on_ranks):
    assert on_ranks(2, only_the_first_rank_submits) == [5, 5]
