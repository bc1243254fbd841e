"""Muon against torch's own, one matrix at a time, and against the SVD."""

import copy

import pytest
import torch
from torch import nn

import turnout
from tests.hf.families import tiny_model
from tests.kernels.problems import relative_error
from tests.model.parts import small_decoder
from tests.parallel.models import EXPERTS, WIDTH, Model, own, spread, whole, world
from turnout import Muon, muon_parameter_groups, parallel


def after_steps(optimizer, parameters, gradients):
    """How far each parameter has moved."""
    before = [parameter.detach().clone() for parameter in parameters]
    for step in gradients:
        for parameter, gradient in zip(parameters, step, strict=True):
            parameter.grad = gradient.clone()
        optimizer.step()
    return torch.stack([now.detach() - then for now, then in zip(parameters, before, strict=True)])


@pytest.mark.parametrize(("shape", "blocks"), [((3, 24, 40), 1), ((2, 48, 16), 2), ((2, 2, 30, 10), 1)])
def test_each_expert_moves_as_under_torchs_muon(shape, blocks):
    stacked, gradients = nn.Parameter(torch.randn(shape)), torch.randn(4, 1, *shape)
    apart = (-1, shape[-2] // blocks, shape[-1])
    matrices = [nn.Parameter(matrix.clone()) for matrix in stacked.detach().view(apart)]
    options = {"lr": 0.01, "weight_decay": 0.2, "momentum": 0.8}
    ours = Muon([{"params": [stacked], "row_blocks": blocks}], **options)
    theirs = torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **options)
    expected = after_steps(theirs, matrices, gradients.view(4, *apart))
    # torch iterates in bfloat16
    assert relative_error(after_steps(ours, [stacked], gradients).view(apart), expected) < 0.02


def test_the_update_has_the_gradients_singular_vectors_and_values_near_1():
    weights, gradient = nn.Parameter(torch.zeros(2, 20, 50)), torch.randn(2, 20, 50)
    update = -after_steps(Muon([weights], lr=1.0), [weights], [[gradient]])[0] / (0.2 * 50**0.5)
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    core = left.mT @ update @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    assert 0.65 < values.min() < values.max() < 1.25
    assert relative_error(core, values.diag_embed()) < 1e-4


def test_other_groups_move_as_under_adamw():
    ours, gradients = nn.Parameter(torch.randn(5, 7)), torch.randn(4, 1, 5, 7)
    theirs, options = copy.deepcopy(ours), {"lr": 0.01, "weight_decay": 0.2, "betas": (0.5, 0.7), "eps": 0.1}
    expected = after_steps(torch.optim.AdamW([theirs], **options), [theirs], gradients)
    actual = after_steps(Muon([{"params": [ours], "use_muon": False}], **options), [ours], gradients)
    assert relative_error(actual, expected) < 1e-5


def test_an_idle_expert_does_not_run_on_its_old_momentum():
    weights, gradients = nn.Parameter(torch.randn(2, 6, 6)), torch.randn(2, 1, 2, 6, 6)
    gradients[1, 0, 0] = 0
    optimizer = Muon([weights], lr=0.1, weight_decay=0)
    assert after_steps(optimizer, [weights], gradients[:1]).all()
    idle, busy = after_steps(optimizer, [weights], gradients[1:])[0]
    assert busy.all()
    assert not idle.any()


def kinds_of(model, **options):
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        names[parameter]: group.get("row_blocks", "undecayed" if "weight_decay" in group else "adamw")
        for group in muon_parameter_groups(model, **options)
        for parameter in group["params"]
    }


def test_a_decoder_is_split():
    model = small_decoder(depth=2, dense_layers=1, shared_experts=1, convolution=3, streams=2, mtp_modules=1)
    kinds = kinds_of(model)
    assert kinds.keys() == dict(model.named_parameters()).keys()
    assert {name: kind for name, kind in kinds.items() if isinstance(kind, int) and "mtp" not in name} == {
        **{f"blocks.{layer}.mixer.{name}.weight": 1 for layer in (0, 1) for name in ("qkv", "out")},
        "blocks.0.ffn.up.weight": 2,
        "blocks.0.ffn.down.weight": 1,
        **{f"blocks.1.ffn.{bank}.w_in": 2 for bank in ("experts", "shared")},
        **{f"blocks.1.ffn.{bank}.w_out": 1 for bank in ("experts", "shared")},
    }
    assert (kinds["head.weight"], kinds["norm.weight"]) == ("adamw", "undecayed")


@pytest.mark.parametrize(("family", "blocks", "router"), [("mixtral", 2, "gate"), ("gpt_oss", 1, "router")])
def test_a_transformers_model_is_split(family, blocks, router):
    model = tiny_model(family)
    model.model.norm.requires_grad_(False)
    kinds = kinds_of(model, exclude=[model.model.layers[0].self_attn.o_proj.weight])
    layer = {name.removeprefix("model.layers.0."): kind for name, kind in kinds.items()}
    assert (layer["mlp.experts.gate_up_proj"], layer["mlp.experts.down_proj"]) == (blocks, 1)
    assert (layer["self_attn.q_proj.weight"], layer["self_attn.o_proj.weight"]) == (1, "adamw")
    assert (
        layer[f"mlp.{router}.weight"]
        == kinds["lm_head.weight"]
        == kinds["model.embed_tokens.weight"]
        == "adamw"
    )
    assert all(kind == "undecayed" for name, kind in kinds.items() if "bias" in name)
    assert "model.norm.weight" not in kinds


def test_stacked_biases_are_no_matrices():
    kinds = kinds_of(turnout.MoE(8, 6, 4, 2, bias=True, activation="gelu"))
    assert (kinds["experts.w_in"], kinds["experts.b_in"], kinds["experts.b_out"]) == (1, *["undecayed"] * 2)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"params": [torch.ones(3)]}, r"a parameter is \[3\]: pass turnout.muon_parameter_groups"),
        ({"row_blocks": 2}, "no 2 equal blocks"),
        ({"momentum": 1}, "below 1"),
        ({"lr": float("nan")}, "lr must be at least 0"),
        ({"ns_steps": 0}, "ns_steps"),
    ],
)
def test_bad_groups_are_named(group, message):
    with pytest.raises(ValueError, match=message):
        Muon([{"params": [torch.ones(3, 4)]} | group])


def train(shape, wrapper, path=None, resumes=False):
    """Take two steps, with a checkpoint between them, or only the second from that checkpoint."""
    model, batches = Model(), torch.randn(2, 24, WIDTH)
    call = spread(model, shape, wrapper)
    if shape and wrapper == "ddp":
        parallel.place(model, {f"layers.{n}": [1, 0, 0, 1, 1, 1, 0, 0][:EXPERTS] for n in range(3)})
    before, optimizer = whole(model.state_dict()), Muon(muon_parameter_groups(model), lr=0.01, eps=1e-4)
    for number, batch in enumerate(batches):
        if number and path:
            (parallel.load if resumes else parallel.save)(path, call, optimizer)
        if number or not resumes:
            optimizer.zero_grad()
            (call(own(batch)).square().sum() * world()).backward()
            optimizer.step()
    after = whole(model.state_dict())
    return {name: after[name] - before[name] for name, _ in model.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_ranks_move_as_one_process_and_resume_bit_for_bit(wrapper, on_ranks, tmp_path):
    expected, path = train(None, None), tmp_path / "checkpoint"
    first, resumed = (on_ranks(2, train, (2,), wrapper, path, resumes)[0] for resumes in (False, True))
    for name, change in expected.items():
        assert relative_error(first[name], change) < 1e-3, name
        assert torch.equal(resumed[name], first[name]), name
