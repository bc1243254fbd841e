"""`Balancer` under DDP, against one process on all the tokens. Each rank runs this file as a program."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.routers import Stack, assert_same_gradients, gradients
from turnout import Balancer, MoE, Record, watch

SHARES = {
    2: {"uneven": [(0, 3), (3, 16)], "idle": [(0, 16), (16, 16)], "repeated": [(0, 16)] * 2},
    4: {"repeated": [(0, 16)] * 4},
}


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


def only_the_first_rank_submits(rank):
    model = Stack()
    balancer = Balancer(model)

    def submit():
        with watch(model) as seen:
            model(torch.randn(5, 8))
        return balancer.loss(seen)

    if rank == 0:
        submit().backward()
    assert balancer.step().layers[0].tokens == 5
    if rank == 0:
        submit()
    with pytest.raises(RuntimeError, match="got no gradient"):  # on every rank
        balancer.step()


@pytest.mark.parametrize("ranks", SHARES)
def test_the_layout_changes_neither_gradient_nor_record(ranks, tmp_path):
    command = [sys.executable, "-m", "tests.balance.test_ranks", str(tmp_path), str(ranks)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(ranks)]
    assert [worker.wait(timeout=300) for worker in workers] == [0] * ranks
    expected_gradients, expected = one_step((0, 16), ranks=1)
    for name in SHARES[ranks]:
        copies = ranks if name == "repeated" else 1
        for rank in range(ranks):
            assert_same_gradients(torch.load(tmp_path / f"{name}{rank}.pt"), expected_gradients)
            assert_same_gradients(
                torch.load(tmp_path / f"{name}{rank}.other.pt"), other_balancers((0, 16), 1)
            )
            record = Record.load(tmp_path / f"{name}{rank}.json")
            assert record.layers[1].counts == [copies * count for count in expected.layers[1].counts]
            assert record.weighted_loss == pytest.approx(expected.weighted_loss)


if __name__ == "__main__":
    folder, ranks, rank = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(minutes=4), world_size=ranks, rank=rank
    )
    for name, shares in SHARES[ranks].items():
        rank_gradients, rank_record = one_step(shares[rank], ranks)
        torch.save(rank_gradients, f"{folder}/{name}{rank}.pt")
        torch.save(other_balancers(shares[rank], ranks), f"{folder}/{name}{rank}.other.pt")
        rank_record.save(f"{folder}/{name}{rank}.json")
    only_the_first_rank_submits(rank)
    dist.destroy_process_group()
