"""A module that holds a `Balancer` can be copied and pickled."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.hf.families import tiny_model
from tests.routers import steered, two_way
from turnout import Balancer, watch

COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda module: pickle.loads(pickle.dumps(module))}
each_copy = pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)


class Holder(nn.Module):
    def __init__(self, inner, **options):
        super().__init__()
        self.inner = inner
        self.balancer = Balancer(self, **options)

    def forward(self, x):
        with watch(self) as seen:
            self.inner(x)
        return self.balancer.loss(seen)


@each_copy
@pytest.mark.parametrize("scope", ["micro_batch", "global"])
def test_a_copy_made_in_the_middle_of_a_step_goes_on_alone(copied, scope):
    original = Holder(steered(selection_bias=True), scope=scope)
    with watch(original) as seen:
        original.inner(two_way(0.9, 0.9))
        loss = original.balancer.loss(seen)
        twin = copied(original)
    twin(two_way(*[0.1] * 3)).backward()
    assert twin.balancer.step().layers[0].counts == [2, 3]
    assert twin.inner.router.selection_bias.tolist() == pytest.approx([0.001, -0.001])
    assert original.inner.router.weight.grad is None
    assert not original.inner.router.selection_bias.any()
    loss.backward()
    assert original.balancer.step().layers[0].counts == [2, 0]


@each_copy
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_a_copy_balances_its_own_transformers_model(copied, family):
    original, tokens = Holder(tiny_model(family)).train(), torch.arange(4, 16)[None]
    original(tokens).backward()
    original.balancer.step()
    original.zero_grad()
    twin = copied(original)
    twin(tokens).backward()
    assert all(weight.grad is None for weight in original.parameters())
    original(tokens).backward()
    assert twin.balancer.step() == original.balancer.step()
    torch.testing.assert_close(twin.state_dict(), original.state_dict(), rtol=0, atol=0)


def tokens_of_copies():
    def tokens(holder):
        holder(two_way(0.9)).backward()
        return holder.balancer.step().layers[0].tokens

    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    in_world, in_subgroup = (Holder(steered(), process_group=group) for group in (dist.group.WORLD, alone))
    with pytest.raises(RuntimeError, match="lost its process_group"):
        tokens(COPIES["pickle"](in_subgroup))
    return tokens(COPIES["pickle"](in_world)), tokens(copy.deepcopy(in_subgroup))


@pytest.mark.slow
def test_process_groups(on_ranks):
    assert on_ranks(2, tokens_of_copies) == [(2, 1)] * 2
