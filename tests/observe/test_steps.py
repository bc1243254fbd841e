"""Decoding steps are read in bulk, and give what they give one by one."""

from contextlib import nullcontext

import pytest
import torch
from transformers import DynamicCache

from tests.hf.families import DEPTH, EXPERTS, TOP_K, VOCABULARY, tiny_model
from turnout import MoE, Routes, replay, watch
from turnout.hf.blocks import Block, Captured
from turnout.observe import watching

ROWS = 3


@pytest.fixture
def tallied(monkeypatch):
    """The token shapes of the passes that each layer of a record was summed from."""
    shapes, tally = [], watching.tally

    def spy(routings, *others):
        shapes.append([tuple(routing.experts.shape[:-1]) for routing in routings])
        return tally(routings, *others)

    monkeypatch.setattr(watching, "tally", spy)
    return shapes


def assert_as_one_by_one(seen, alone):
    """`alone` holds a watch of each pass."""
    record, routes = seen.record(), seen.routes()
    for layer, expected in zip(record.layers, sum(one.record() for one in alone).layers, strict=True):
        for field in type(layer).model_fields:
            value = getattr(expected, field)
            is_float = field in ("prob_sums", "z_sum")
            assert getattr(layer, field) == (pytest.approx(value, rel=1e-6) if is_float else value), field
    parts = [one.routes() for one in alone]
    for name, experts in routes.experts.items():
        assert torch.equal(experts, torch.cat([part.experts[name] for part in parts], 1))
        assert len(seen.routings[name]) == len(alone)
        if name in parts[-1].dropped:
            assert torch.equal(routes.dropped[name], torch.cat([part.dropped[name] for part in parts], 1))


def watched_whole_and_alone(model, calls):
    alone = []
    with torch.no_grad(), watch(model) as seen:
        for call in calls:
            with watch(model) as one:
                call()
            alone.append(one)
    return seen, alone


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "gpt_oss", "longcat_flash"])
def test_a_transformers_models_steps(family, masked, tallied):
    model = tiny_model(family)
    tokens, cache = torch.randint(VOCABULARY, (ROWS, 13)), DynamicCache(config=model.config)
    real = torch.rand(ROWS, 13) > 0.3
    real[:, 0] = True

    def call(start, end):
        mask = real[:, :end] if masked else None
        return lambda: model(tokens[:, start:end], attention_mask=mask, past_key_values=cache)

    edges = [0, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13]  # a second prompt comes between the steps
    assert_as_one_by_one(*watched_whole_and_alone(model, map(call, edges, edges[1:])))
    assert tallied[0] == [(ROWS, 3), (ROWS, 4), (ROWS, 2), (ROWS, 4)]


def test_steps_that_choose_every_expert():
    """The gates then have the shape of the logits."""
    model = tiny_model("mixtral", num_experts_per_tok=EXPERTS)
    calls = [lambda: model(torch.randint(VOCABULARY, (ROWS, 1)))] * 4
    assert_as_one_by_one(*watched_whole_and_alone(model, calls))


def test_replayed_steps_and_free_ones(tallied):
    model, tokens = tiny_model("mixtral"), torch.randint(VOCABULARY, (ROWS, 1))
    names = [f"model.layers.{number}.mlp" for number in range(DEPTH)]

    def call(is_replayed):
        experts = {name: torch.rand(ROWS, 1, EXPERTS).topk(TOP_K).indices for name in names}
        experts[names[0]][1] = -1
        with replay(model, Routes(experts)) if is_replayed else nullcontext():
            model(tokens)

    calls = [lambda flag=flag: call(flag) for flag in (False, False, True, True, True)]
    assert_as_one_by_one(*watched_whole_and_alone(model, calls))
    assert tallied[0] == [(ROWS, 2), (ROWS, 3)]


def test_steps_of_a_layer_with_padding_and_drops(tallied):
    torch.manual_seed(0)
    layer = MoE(d_model=8, d_hidden=8, num_experts=4, top_k=2, capacity_factor=0.5)
    calls = [lambda: layer(torch.randn(16, 1, 8), torch.rand(16, 1) > 0.3)] * 5
    seen, alone = watched_whole_and_alone(layer, calls)
    assert_as_one_by_one(seen, alone)
    assert seen.routes().dropped["moe"].any()
    assert tallied[0] == [(16, 5)]


def test_a_given_mask_describes_each_step():
    layer = MoE(d_model=8, d_hidden=8, num_experts=4, top_k=2)
    with watch(layer, mask=torch.tensor([[True], [False], [True]])) as seen:
        for _ in range(4):
            layer(torch.randn(3, 1, 8))
    assert seen.record().layers[0].tokens == 8


def test_each_step_is_a_sequence_in_the_detail():
    layer = MoE(d_model=8, d_hidden=8, num_experts=4, top_k=2)
    seen, _ = watched_whole_and_alone(layer, [lambda: layer(torch.randn(3, 1, 8))] * 4)
    assert seen.record(detail=True).layers[0].detail.pairs == 0


@pytest.mark.parametrize("is_replayed", [False, True])
@pytest.mark.parametrize("own_prefill", [False, True])
def test_stacked_layers_are_read_as_their_slices(own_prefill, is_replayed, tallied):
    """With a prefill of its own, each layer has its own log, and only the steps in it are shared."""
    model = tiny_model("mixtral")
    prompt, lengths = torch.randint(VOCABULARY, (ROWS, 2)), [4, 1, 1, 1, 1, 1]
    logits = [torch.randn(DEPTH, ROWS * length, EXPERTS) for length in lengths]
    masks = [torch.rand(ROWS, length) > 0.3 for length in lengths]

    def blocks_of(seen):
        return {hook: number for number, layer in enumerate(seen._layers) for hook in layer.hooks[:1]}

    def forward(input_ids, attention_mask, *, step, seen, stacked):
        gates, experts = logits[step].softmax(-1).topk(TOP_K)
        dictated, shape = experts.flip(-1), tuple(input_ids.shape)
        if stacked:
            replayed = (dictated, None) if is_replayed else None
            return Captured(shape, (logits[step],), experts, gates, replayed, blocks_of(seen)).publish(model)
        for block, row in blocks_of(seen).items():
            assert isinstance(block, Block)
            replayed = (dictated[row], None) if is_replayed else None
            one = Captured(shape, (logits[step][row],), experts[row], gates[row], replayed)
            block.tap.publish(one, block.module)
        return None

    def run(steps, *, stacked):
        with watch(model) as seen:
            for step in steps:
                if step is None:
                    model(prompt)
                    continue
                model.model.forward = forward
                tokens = torch.zeros(ROWS, lengths[step], dtype=torch.int64)
                model.model(tokens, masks[step], step=step, seen=seen, stacked=stacked)
                del model.model.forward
                if step == 2:
                    seen.record()  # reading inside the block loses nothing, and counts nothing twice
        return seen

    steps = [None] * own_prefill + list(range(len(lengths)))
    seen, alone = run(steps, stacked=True), [run([step], stacked=False) for step in steps]
    tallied.clear()
    assert_as_one_by_one(seen, alone)
    assert tallied[0][own_prefill:] == [(ROWS, 4), (ROWS, 5)]
    real = sum(int(mask.sum()) for mask in masks) + own_prefill * prompt.numel()
    assert [layer.tokens for layer in seen.record().layers] == [real] * DEPTH
