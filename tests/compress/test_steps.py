"""Saliency, rounding, scores and the integer program, each against its definition."""

import os
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import milp

import turnout
from tests.hf.families import tiny_model
from turnout.compress import gptq
from turnout.compress.calibration import Sites, calibrate, first_of
from turnout.compress.candidates import Freedom, size_of
from turnout.compress.gptq import rounded_matrix
from turnout.compress.metrics import qualities
from turnout.compress.milp import solve
from turnout.compress.recipes import Choice, sites_for
from turnout.compress.saliency import Saliency, saliency_of
from turnout.compress.search import Space
from turnout.compress.step_cache import StepCache
from turnout.data.calibration import CalibrationText
from turnout.data.text import find_domains
from turnout.data.tokenizers import ByteTokenizer
from turnout.formats import quantize
from turnout.model.running import use_kernels
from turnout.saved.weights import header_bytes
from turnout.surgery.changes import ExpertShape
from turnout.surgery.experts import expert_layers

FORMATS = (None, "int8", "int4")


def test_saliency_uses_the_gates_that_were_applied():
    moe = turnout.MoE(1, 1, 4, 2, activation="relu")
    moe.router.weight.data = torch.tensor([[0.45], [0.30], [0.15], [0.10]]).log()
    moe.experts.w_in.data.fill_(1)
    moe.experts.w_out.data = torch.tensor([2.0, -5, 100, 100]).view(4, 1, 1)
    routing = moe.router(x := torch.ones(3, 1))
    saliency = Saliency.of(expert_layers(moe)[0].bank, x, routing.experts, routing.gates)
    assert saliency.scores("reap")[:2].tolist() == pytest.approx([1.2, 2.0])
    assert saliency.scores("sum")[:2].tolist() == pytest.approx([3.6, 6.0])
    assert saliency.scores("frequency")[:2].tolist() == [3, 3]
    assert saliency.unseen == [2, 3]
    assert saliency.scores("sum")[2:].isnan().all()
    assert saliency.best_experts("sum", 2, groups=1).tolist() == [0, 1]
    assert saliency.best_experts("sum", 2, groups=2).tolist() == [1, 2]


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "nemotron_h"])
def test_calibration_sees_what_the_model_s_own_experts_compute(family, tmp_path):
    model, calls = tiny_model(family).requires_grad_(False), []
    layer = expert_layers(model)[1]
    hook = layer.bank.module.register_forward_pre_hook(lambda _, args: calls.append(args))
    batches = list(torch.randint(250, (2, 3, 10)))
    calibration = calibrate(model, batches, Sites([f"{layer.name}.experts"]), tmp_path, lambda _: None)
    hook.remove()
    x, experts, gates = (torch.cat(own) for own in zip(*calls, strict=True))
    alone = (layer.bank.module(x, experts, gates * (experts == expert)) for expert in range(8))
    expected = [float(y.norm(dim=1).sum()) for y in alone]
    assert saliency_of(layer, calibration).totals.tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("inputs", [96, 75])
def test_calibrated_rounding_beats_the_nearest_value_on_new_inputs(inputs):
    mixing, weight = (
        torch.randn(inputs, inputs) * torch.logspace(0, -2, inputs)[:, None],
        torch.randn(40, inputs),
    )
    seen, unseen = torch.randn(2, 4000, inputs) @ mixing
    calibrated, nearest = (
        (unseen @ (one - weight).T).square().sum()
        for one in (rounded_matrix(weight, seen), quantize(weight, "int4"))
    )
    assert calibrated < 0.6 * nearest
    # With nothing to go by, no weight can make up for another.
    assert torch.equal(rounded_matrix(weight, seen * 0).packed, quantize(weight, "int4").packed)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_rounded_experts_are_close_to_the_unquantised_ones_also_when_they_are_read_back(family, tmp_path):
    model, steps = use_kernels(tiny_model(family)).requires_grad_(False), workshop_for(tmp_path, 256)
    layer, x = expert_layers(model)[0], torch.randn(1, 50, 32)
    first, again = (followed(steps, model, {layer.name: Choice(format="int4")}) for _ in range(2))
    wide, ours, theirs = (first_of(one.get_submodule(layer.name)(x)) for one in (model, first, again))
    assert torch.equal(ours, theirs)
    assert 0.02 < (ours - wide).norm() / wide.norm() < 0.2


def test_experts_are_pruned_first_and_each_is_rounded_on_its_own_tokens(tmp_path, monkeypatch):
    model, steps = use_kernels(tiny_model("mixtral")).requires_grad_(False), workshop_for(tmp_path, 256)
    name, rounded, plain = expert_layers(model)[0].name, [], gptq.visit
    whole = followed(steps, model, {name: Choice(format="int4")}).get_submodule(name).experts
    monkeypatch.setattr(gptq, "visit", lambda *given: rounded.append(given[1]) or plain(*given))
    saliency = saliency_of(expert_layers(model)[0], steps.calibration(model, sites_for(model, {})))
    for count in (5, 3):  # the second must not be taken from the first one's cache
        shape = ExpertShape(num_experts=count, d_hidden=24, top_k=2)
        fewer = followed(steps, model, {name: Choice(shape=shape, format="int4")}).get_submodule(name).experts
        kept = saliency.best_experts("sum", count, 1)
        assert kept.tolist() != list(range(count))
        for matrices in ("gate_up_proj", "down_proj"):
            assert torch.equal(getattr(fewer, matrices).packed, getattr(whole, matrices).packed[kept])
    assert len(rounded) == 5 + 3


@pytest.mark.parametrize("packed", [False, True])
def test_the_recorded_gradients_are_those_of_a_plain_backward_pass(packed, tmp_path, monkeypatch):
    monkeypatch.setattr("turnout.compress.memory._VALUES_AT_ONCE", 1000)  # three tokens' logits
    monkeypatch.setattr(torch, "multinomial", lambda rows, *_, **__: rows.argmin(1, keepdim=True))
    model = use_kernels(tiny_model("granitemoe")).requires_grad_(False)
    model = turnout.quantize(model, dense="int8") if packed else model
    names = ["model.embed_tokens", "model.layers.0.self_attn.v_proj", expert_layers(model)[1].name, "lm_head"]
    batches, runs = list(torch.randint(250, (2, 2, 7))), []
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: runs.append(1))
    _, scoring = calibrate(model, batches, Sites(names, names), tmp_path, lambda _: None).halves
    assert len(runs) == 3  # the batch with gradients runs each layer twice

    seen = {}
    for name in names:
        note = lambda _, args, y, name=name: seen.update({name: (args[0], first_of(y).requires_grad_())})  # noqa: E731
        model.get_submodule(name).register_forward_hook(note)
    logits = model(batches[1]).logits.flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, logits.argmin(1), reduction="sum")
    for name, expected in zip(
        names, torch.autograd.grad(loss, [seen[name][1] for name in names]), strict=True
    ):
        (recorded,) = scoring.calls(name)
        assert torch.allclose(recorded.inputs[0], seen[name][0], atol=1e-5)
        assert (recorded.gradient - expected).norm() < 1e-5 * expected.norm()


@st.composite
def programs(draw):
    kinds, scale = draw(st.integers(1, 3)), draw(st.sampled_from([1, 10**9]))
    size = st.builds(lambda many, few: many * scale + few, st.integers(-9, 9), st.integers(0, 3))
    candidate = st.tuples(
        st.sampled_from([0, 1e-4, 0.003, 0.01, 0.25, 1, 1.5, 40]), st.tuples(*[size] * kinds)
    )
    parts = draw(st.lists(st.lists(candidate, min_size=1, max_size=4), min_size=1, max_size=5))
    some = [draw(st.sampled_from(part))[1] for part in parts]
    return parts, [sum(own) + draw(st.integers(-1, 2)) for own in zip(*some, strict=True)]


@settings(max_examples=200)
@given(program=programs())
def test_the_integer_program_equals_brute_force(program):
    parts, limits = program

    def loss_of(picked):
        totals = map(sum, zip(*(sizes for _, sizes in picked), strict=True))
        return sum(loss for loss, _ in picked) if all(map(int.__le__, totals, limits)) else None

    least = min((loss for loss in map(loss_of, product(*parts)) if loss is not None), default=None)
    chosen = solve(*([[one[field] for one in part] for part in parts] for field in (0, 1)), limits)
    found = chosen and loss_of([part[number] for part, number in zip(parts, chosen, strict=True)])
    assert found == pytest.approx(least, abs=1e-9)


def test_the_solver_cannot_write_into_the_json(monkeypatch, capfd):
    monkeypatch.setattr("turnout.compress.milp.milp", lambda *a, **k: os.write(1, b"HiGHS") and milp(*a, **k))
    assert solve([[1.0, 0.0]], [[[1], [2]]], [1]) == [0]
    os.write(1, b"{}")
    assert capfd.readouterr().out == "{}"


def workshop_for(folder, tokens):
    batches = list(torch.randint(4, 250, (4, tokens // 64, 16)))
    return StepCache(folder, CalibrationText(batches, batches[1::2], []))


def followed(steps, model, recipe):
    calibration = steps.calibration(model, sites_for(model, recipe))
    child = steps.with_layers(
        model, recipe, steps.saliencies(model, calibration), calibration, quantizes=True
    )
    return use_kernels(steps.with_dense(child, recipe, calibration))


def test_a_score_is_close_to_the_kl_of_swapping_that_candidate_in(tmp_path):
    model, steps = use_kernels(tiny_model("mixtral")).requires_grad_(False), workshop_for(tmp_path, 8192)
    space = Space.of(model, freedom := Freedom(FORMATS, FORMATS, top_k=False, cache_tokens=16))
    scores, last, head = steps.scores(model, space, freedom), space.parts[1], space.parts[-1]
    shapes = (one for one in last.growth if one.shape and not one.format)
    fewer = next(one for one in shapes if (one.shape.num_experts, one.shape.d_hidden) == (7, 24))
    for part, choice in [(last, Choice(format="int8")), (last, fewer), (head, Choice(format="int8"))]:
        child = followed(steps, model, {part.name: choice})
        _, measured = qualities([model.double(), child.double()], steps.samples.held_out, lambda _: None)
        model.float()
        assert scores[part.name][list(part.growth).index(choice)] == pytest.approx(measured.kl, rel=0.5)


@pytest.mark.parametrize("family", ["nemotron_h", "qwen2_moe", "gpt_oss"])
def test_the_sizes_that_the_search_counts_on_are_those_of_the_result(family, tmp_path):
    hybrid = (
        {"layers_block_type": ["mamba", "moe", "mamba", "attention", "mamba"]}
        if family == "nemotron_h"
        else {}
    )
    model = use_kernels(
        tiny_model(family, tie_word_embeddings=family == "qwen2_moe", **hybrid)
    ).requires_grad_(False)
    space, steps = (
        Space.of(model, Freedom(FORMATS, FORMATS, top_k=True, cache_tokens=50)),
        workshop_for(tmp_path, 128),
    )
    for draw in range(3):
        recipe = {
            part.name: list(part.growth)[torch.randint(len(part.growth), ()) if draw else -1]
            for part in space.parts
        }
        size = size_of(followed(steps, model, recipe), 50)
        assert space.size_with(recipe) == size._replace(bytes=size.bytes + header_bytes(model))


def test_calibration_takes_each_text_s_start_and_measures_on_its_end(tmp_path):
    (first := tmp_path / "first.txt").write_text("a" * 90 + "b" * 810 + "c" * 100)
    (second := tmp_path / "second.txt").write_text("d" * 36 + "e" * 4)
    sizes = {"context": 16, "max_tokens": 120, "eval_tokens": 50}
    samples = CalibrationText.read(find_domains([first, second]), [], ByteTokenizer(), tmp_path, **sizes)
    calibration, held_out = (
        bytes(torch.cat([one.flatten() for one in own]).tolist())
        for own in (samples.calibration, samples.held_out)
    )
    assert (calibration, held_out) == (b"a" * 84 + b"d" * 36, b"c" * 46 + b"e" * 4)
    for count in range(4, 40):
        few = CalibrationText.read(
            find_domains([first]),
            find_domains([second]),
            ByteTokenizer(),
            tmp_path,
            **sizes | {"max_tokens": count},
        )
        assert len(few.calibration) > 1
