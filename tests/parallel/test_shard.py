"""A sharded model against one process on all the tokens."""

import math
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.hf.families import tiny_model
from tests.parallel.models import EXPERTS, WIDTH, Model, assert_close, mesh_of, own, spread, whole, world
from tests.routers import steered
from turnout import Balancer, MoE, parallel, replay, watch
from turnout.parallel import dispatcher

SHAPES = [(1,), (2,), (4,), (2, 2), (2, 1)]


def train(shape, wrapper="ddp", *, cuts=None, placed=False, bias_update="sign", **forms):
    """Two steps of plain SGD, which hides no constant factor. The task loss is a mean over all tokens."""
    torch.manual_seed(0)
    model, x, mask = Model(**forms), torch.randn(16, WIDTH) + 0.5, torch.arange(16) % 7 != 5
    call, x, results = spread(model, shape, wrapper), own(x, cuts).requires_grad_(), {}
    balancer = Balancer(call, coefficient=0.5, z_coefficient=0.1, scope="global", bias_update=bias_update)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    for step in range(2):
        optimizer.zero_grad()
        with watch(call) as seen:
            y = call(x, own(mask, cuts))
        (y.square().sum() * world() / 16 + balancer.loss(seen)).backward()
        if not placed:  # a placed parameter lists its experts rank by rank
            results |= whole({f"{step} {name}": one.grad for name, one in model.named_parameters()})
        results[f"{step} norm"] = parallel.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        record = balancer.step()
        if placed and shape and step == 0:
            parallel.place(call, parallel.plan_placement(record, shape[-1]), optimizer)
    rows = {"y": y.detach(), "x": x.grad / world()}
    return rows, results | whole(model.state_dict()), record, parallel.pool(seen.record())


def assert_equals_one_process(on_ranks, shape, *arguments, **options):
    rows, tensors, record, _ = train(None, **options)
    results = on_ranks(math.prod(shape), train, shape, *arguments, **options)
    assert tensors["0 norm"] > 0.5
    assert_close({name: torch.cat([result[0][name] for result in results]) for name in rows}, rows)
    for _, their_tensors, *records in results:
        assert_close(their_tensors, tensors)
        assert their_tensors["1 norm"] == results[0][1]["1 norm"]
        assert records[0].weighted_loss == pytest.approx(record.weighted_loss)
        for theirs in records:
            for layer, expected in zip(theirs.layers, record.layers, strict=True):
                exact = {"name", "tokens", "counts", "kept", "first_counts", "unbiased_counts"}
                assert layer.model_dump(include=exact) == expected.model_dump(include=exact)
                assert layer.prob_sums == pytest.approx(expected.prob_sums, rel=1e-5)
    return results[0][2]


@pytest.mark.parametrize("shape", SHAPES)
def test_outputs_gradients_norms_and_records_are_those_of_one_process(on_ranks, shape):
    layer = assert_equals_one_process(on_ranks, shape).layers[0]
    if shape[-1] > 1:
        by_rank = torch.tensor(layer.kept).view(shape[-1], -1).sum(1)
        assert layer.rank_counts == by_rank.tolist()
        assert layer.straggler_factor == pytest.approx(float(by_rank.max() / by_rank.double().mean()))


@pytest.mark.parametrize(
    ("shape", "wrapper"), [((2,), "fsdp"), ((2, 2), "fsdp"), ((2, 2), "fsdp with experts")]
)
@pytest.mark.parametrize("placed", [False, True])
def test_with_fsdp(on_ranks, shape, wrapper, placed):
    assert_equals_one_process(on_ranks, shape, wrapper, placed=placed)


@pytest.mark.parametrize("shape", [(2,), (2, 2)])
def test_with_activation_checkpointing_and_quantile_balancing(on_ranks, shape):
    assert_equals_one_process(on_ranks, shape, checkpointed=True, bias_update="quantile")


@pytest.mark.parametrize(("shape", "cuts"), [((2,), [16]), ((4,), [0, 9, 9]), ((2, 2), [0, 0, 9])])
def test_ranks_with_no_tokens(on_ranks, shape, cuts):
    assert_equals_one_process(on_ranks, shape, cuts=cuts, checkpointed=True)


@pytest.mark.parametrize("shape", [(2,), (4,), (2, 2)])
def test_placing_the_experts_changes_neither_the_function_nor_its_training(on_ranks, shape):
    record = assert_equals_one_process(on_ranks, shape, placed=True)
    assert any(layer.expert_ranks != sorted(layer.expert_ranks) for layer in record.layers)


def train_by_pairs(shape):
    """On every other rank, as happens when few of its tokens' slots are for it."""
    with mock.patch.object(dispatcher, "_MOST_SLOTS_PER_PAIR", 99 * (dist.get_rank() % 2)):
        return train(shape, checkpointed=True)[:2]


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_ranks_may_differ_in_whether_they_run_slots_or_pairs(on_ranks, shape):
    rows, tensors, *_ = train(None)
    their_rows, their_tensors = zip(*on_ranks(4, train_by_pairs, shape), strict=True)
    assert_close({name: torch.cat([one[name] for one in their_rows]) for name in rows}, rows)
    assert_close(their_tensors[0], tensors)


def placed_while_gathered():
    model, x = Model(), torch.randn(5, WIDTH)
    spread(model, (2, 2), "fsdp with experts")
    for layer in model.layers:
        layer.experts.set_reshard_after_forward(False)
    with torch.no_grad():
        before = model(x)
        parallel.place(model, {"layers.0": [1, 0] * 4})
        model.layers[0].experts.reshard()
        return {"y": model(x)}, {"y": before}


def test_placing_after_an_evaluation_moves_fsdps_real_parameters(on_ranks):
    assert_close(*on_ranks(4, placed_while_gathered)[0])


def in_the_wrong_order(path):
    model = Model()
    early = torch.optim.SGD(model.parameters())
    spread(model, (2,), None)
    with pytest.warns(UserWarning, match="make it after sharding"):
        model(torch.randn(2 + dist.get_rank(), WIDTH)).sum().backward()
    with pytest.raises(ValueError, match="make it after sharding"):
        parallel.save(path, model, early)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with pytest.warns(UserWarning, match="DDP or FSDP must span all"):
        parallel.save(path, model)
    replica = torch.nn.parallel.DistributedDataParallel(torch.compile(model, backend="eager"))
    with warnings.catch_warnings(action="error"):
        parallel.save(path, replica)
    return parallel.load(path, Model())


def test_an_early_optimiser_and_a_missing_ddp_are_noticed(on_ranks, tmp_path):
    assert on_ranks(2, in_the_wrong_order, tmp_path / "model") == [{}, {}]


def collapsed(shape, cuts, backend):
    torch.manual_seed(0)
    layer = steered(4, 2, backend=backend)
    call, x = spread(layer, shape), own(torch.rand(16, 4) + torch.tensor([5, 5, 0, 0]), cuts)
    for _ in range(2):  # DDP complains of a missing gradient only at the next step
        layer.zero_grad()
        # An idle rank makes up its input, so that needs no gradient while the others' does.
        y = call(x.requires_grad_() if len(x) else torch.empty(0, 4))
        (y.square().sum() * world()).backward()
    return y.detach(), whole({name: one.grad for name, one in layer.named_parameters()})


@pytest.mark.parametrize("backend", ["reference", "torch", "native"])
@pytest.mark.parametrize("cuts", [[8], [16], [0]])
def test_all_tokens_go_to_the_first_rank(on_ranks, cuts, backend):
    y, gradients = collapsed(None, None, backend)
    outputs, their_gradients = zip(*on_ranks(2, collapsed, (2,), cuts, backend), strict=True)
    assert_close({"y": torch.cat(outputs)}, {"y": y})
    for theirs in their_gradients:
        assert_close(theirs, gradients)
        assert not theirs["experts.w_in"][2:].any()


def beside_a_local_copy(options, dtype=torch.float32, *, autocast=False, frozen=False, compiled=False):
    """Rules that couple tokens act on each rank's own, so the reference is an unsharded layer on those."""
    torch.manual_seed(0)
    local, sharded = (MoE(WIDTH, 12, EXPERTS, 2, **options).to(dtype) for _ in range(2))
    sharded.load_state_dict(local.state_dict())
    parallel.shard(sharded, mesh_of((2,)))
    results, x = [], own(torch.randn(4, 16, WIDTH, dtype=dtype), [1])
    for layer in (sharded, local):
        layer.experts.requires_grad_(not frozen)
        call = torch.compile(layer, backend="aot_eager") if compiled and layer is sharded else layer
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=autocast), watch(layer) as seen:
            y = call(x)
        y.float().square().sum().backward()
        layer.eval()
        with torch.inference_mode(), replay(layer, seen.routes()):
            again = layer(x.flip(-1))
        results.append({"y": y.detach(), "router": layer.router.weight.grad, "replayed": again})
    assert results[0]["y"].dtype == results[1]["y"].dtype
    return results


@pytest.mark.parametrize(
    ("options", "how", "limit"),
    [
        ({"capacity_factor": 0.8}, {}, 1e-5),
        ({"router": "gshard"}, {}, 1e-5),
        ({"router": "expert_choice", "causal": False}, {}, 1e-5),
        ({}, {"dtype": torch.float64}, 1e-12),
        ({}, {"dtype": torch.bfloat16}, 2e-2),
        ({"d_latent": 7}, {"autocast": True}, 2e-2),
        ({}, {"frozen": True}, 1e-5),
        ({"shared_experts": 1}, {"compiled": True}, 1e-5),
    ],
    ids=str,
)
def test_other_rules_dtypes_and_modes(on_ranks, options, how, limit):
    for sharded, local in on_ranks(2, beside_a_local_copy, options, **how):
        assert_close(sharded, local, limit)


def clipped():
    layer = MoE(4, 4, 2, 1)
    parallel.shard(layer, mesh_of((2,)))
    for parameter in layer.parameters():
        parameter.grad = torch.zeros_like(parameter)
    layer.router.weight.grad[0, 0] = 12
    layer.experts.w_in.grad.to_local()[0, 0, 0] = 3 + dist.get_rank()
    norm = parallel.clip_grad_norm_(layer.parameters(), 1)
    return [
        float(one) for one in (norm, layer.router.weight.grad.sum(), layer.experts.w_in.grad.to_local().sum())
    ]


def test_all_ranks_clip_by_one_norm(on_ranks):
    assert on_ranks(2, clipped) == [pytest.approx([13, 12 / 13, own / 13]) for own in (3, 4)]


def collectives_for_statistics():
    model = Model()
    spread(model, (2,), None)
    balancer, counts = Balancer(model, scope="global", bias_update="quantile"), []
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        for _ in range(3):
            with watch(model) as seen:
                model(torch.randn(4, WIDTH))
            balancer.loss(seen).backward()
            counts.append(spy.call_count)
        balancer.step()
        return [*counts, spy.call_count]


def test_statistics_take_one_collective_for_each_micro_batch_and_one_for_the_step(on_ranks):
    assert on_ranks(2, collectives_for_statistics) == [[1, 2, 3, 4]] * 2


def with_different_seeds(names):
    torch.manual_seed(dist.get_rank())
    layer = MoE(4, 4, 4, 1)
    first = layer.experts.w_in.detach().clone()
    parallel.shard(layer, mesh_of((2, 2), names))
    return first, layer.experts.w_in.to_local().detach()


@pytest.mark.parametrize(
    ("names", "halves"), [(("dp", "ep"), [0, 1, 0, 1]), (None, [0, 1, 0, 1]), (("ep", "dp"), [0, 0, 1, 1])]
)
def test_all_ranks_take_their_experts_from_the_first(on_ranks, names, halves):
    firsts, held = zip(*on_ranks(4, with_different_seeds, names), strict=True)
    assert all(map(torch.equal, held, (firsts[0].chunk(2)[half] for half in halves)))


def misuse():
    mesh, rank, model = mesh_of((2,)), dist.get_rank(), Model()
    uneven = torch.nn.Sequential(MoE(4, 4, 4, 1), MoE(4, 4, 3, 1))
    for call, message in [
        (lambda: parallel.shard(uneven, mesh), "3 experts cannot be spread evenly over 2 ranks"),
        (lambda: parallel.shard(torch.nn.Linear(2, 2), mesh), "holds no MoE layer"),
        (lambda: parallel.shard(tiny_model("mixtral"), mesh), "only turnout.MoE layers"),
        (lambda: parallel.shard(model, dist.group.WORLD), "expected a DeviceMesh"),
        (lambda: parallel.shard(model, mesh, exchange_format="fp4"), "unknown exchange_format"),
        (
            lambda: parallel.shard(torch.nn.parallel.DistributedDataParallel(Model()), mesh),
            "shard the model first",
        ),
        (lambda: parallel.place(model, {}), "not sharded"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert not parallel.expert_parameters(uneven)
    parallel.shard(model, mesh)
    x = torch.randn(2, WIDTH)
    for call, message in [
        (lambda: parallel.shard(model, mesh), "sharded already"),
        (lambda: parallel.place(model, {"layers.0": [0] * 8}), "needs 4 experts on each"),
        (lambda: parallel.place(model, {"layers.9": [0, 1] * 4}), "no sharded layer 'layers.9'"),
        (lambda: parallel.place(model, {"layers.0": [rank, 1 - rank] * 4}), "different placements"),
        (lambda: model.layers[2 * rank](x), "in different MoE layers"),
        (lambda: torch.set_grad_enabled(bool(rank))(model.forward)(x), "whether gradients are enabled"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
    return model(x).shape


def test_misuse_is_refused_on_all_ranks_and_leaves_the_model_usable(on_ranks):
    assert on_ranks(2, misuse) == [(2, WIDTH)] * 2
