"""Initial weights and checkpoints, whatever the layout."""

import math
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.parallel.models import EXPERTS, WIDTH, Model, assert_close, mesh_of, spread, whole
from turnout import MoE, parallel
from turnout.model.decoder import Decoder
from turnout.train.config import new_config
from turnout.train.presets import PRESETS, with_presets

PLACEMENTS = {2: [1, 0, 0, 1, 1, 1, 0, 0], 4: [3, 0, 2, 2, 1, 3, 0, 1]}


def arranged(shape, wrapper, placed):
    model = Model()
    call = spread(model, shape, wrapper)
    if placed:
        parallel.place(model, {f"layers.{n}": PLACEMENTS[shape[-1]] for n in range(3)})
    return model, call, torch.optim.Adam(model.parameters())


def rows_here(bank, stacked):
    """This rank's experts, and their rows."""
    if not isinstance(stacked, DTensor):
        return torch.arange(EXPERTS), stacked.detach()
    by_rank = torch.tensor(bank.layout.expert_ranks).argsort(stable=True)
    (piece,) = stacked.__create_chunk_list__()
    return by_rank[piece.offsets[0] :][: piece.sizes[0]], stacked.detach().to_local()


def numbered_tensors(model, optimizer):
    for layer in model.layers:
        for parameter in layer.experts.parameters():
            state = optimizer.state[parameter]
            for offset, stacked in enumerate((parameter, state["exp_avg"], state["exp_avg_sq"])):
                experts, rows = rows_here(layer.experts, stacked)
                yield rows, (experts + 100 * offset).view(-1, *[1] * (rows.dim() - 1)).expand_as(rows)


def save_numbered(path, shape, wrapper="ddp", placed=False):
    """Expert i is filled with i, and its moments with 100 + i and 200 + i."""
    model, call, optimizer = arranged(shape, wrapper, placed)
    call(torch.randn(4, WIDTH)).sum().backward()
    optimizer.step()
    for rows, numbers in numbered_tensors(model, optimizer):
        rows.copy_(numbers)
    parallel.save(path, call, optimizer, metadata={"note": "kept"})
    return whole(model.state_dict() | {"moment": optimizer.state[model.first.weight]["exp_avg"]})


def load_numbered(path, shape, wrapper="ddp", placed=False):
    model, call, optimizer = arranged(shape, wrapper, placed)
    assert parallel.load(path, call, optimizer) == {"note": "kept"}
    assert all(torch.equal(rows, numbers.float()) for rows, numbers in numbered_tensors(model, optimizer))
    assert {float(state["step"]) for state in optimizer.state.values()} == {1}
    return whole(model.state_dict() | {"moment": optimizer.state[model.first.weight]["exp_avg"]})


LAYOUTS = [(None,), ((2,),), ((4,), "ddp", True), ((2, 2),), ((2, 2), "fsdp with experts", True)]


@pytest.mark.parametrize("written_by", LAYOUTS, ids=str)
def test_any_layout_loads_what_any_other_saved(on_ranks, tmp_path, written_by):
    def run(function, shape, *rest):
        arguments = (tmp_path / "model.safetensors", shape, *rest)
        return on_ranks(math.prod(shape), function, *arguments)[-1] if shape else function(*arguments)

    saved = run(save_numbered, *written_by)
    assert saved["layers.1.experts.w_out"][:, 0, 0].tolist() == list(range(EXPERTS))
    for layout in LAYOUTS:
        assert_close(run(load_numbered, *layout), saved, limit=0)


def from_a_plain_state_dict():
    reference, x = Model(), torch.randn(5, WIDTH)
    model, *_ = arranged((2,), None, True)
    model.load_state_dict(reference.state_dict())
    return [{"y": one(x).detach()} for one in (model, reference)]


def test_a_placed_model_takes_an_ordinary_state_dict(on_ranks):
    assert_close(*on_ranks(2, from_a_plain_state_dict)[1])


def test_each_rank_writes_a_file_and_a_missing_or_cut_one_is_named(on_ranks, tmp_path):
    path = tmp_path / "a [b].safetensors"
    for _ in range(2):
        on_ranks(2, save_numbered, path, (2,))
    (folder,) = (child for child in tmp_path.iterdir() if child != path)
    first, second = sorted(folder.iterdir())
    assert first.stat().st_size == pytest.approx(second.stat().st_size, rel=0.02)
    for damage, message in [
        (lambda: first.write_bytes(first.read_bytes()[:-8]), "is damaged"),
        (first.unlink, "lacks a rank's file"),
        (lambda: shutil.rmtree(folder), "needs the folder"),
    ]:
        damage()
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            parallel.load(path, Model())


def save_on_a_full_disk(path, unlucky, function):
    model, *_ = arranged((2,), None, False)
    failure = mock.patch(function, side_effect=OSError("No space left"))
    if dist.get_rank() == unlucky:
        failure.start()
    with pytest.raises(OSError, match="No space left"):
        parallel.save(path, model)
    mock.patch.stopall()


@pytest.mark.parametrize(("rank", "function"), [(1, "os.fsync"), (0, "pathlib.Path.replace")])
def test_a_save_that_fails_on_one_rank_fails_on_all_and_leaves_the_last_one(
    on_ranks, tmp_path, rank, function
):
    saved, _ = on_ranks(2, save_numbered, tmp_path / "model", (2,))
    on_ranks(2, save_on_a_full_disk, tmp_path / "model", rank, function)
    assert_close(load_numbered(tmp_path / "model", None), saved, limit=0)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_file_of_another_model_is_refused_and_changes_nothing(tmp_path):
    parallel.save(tmp_path / "model", MoE(4, 4, 4, 1))
    for layer, message in [
        (MoE(4, 4, 2, 1), r"is \[2, 8, 4\] in the model"),
        (MoE(4, 4, 4, 1, bias=True), "absent"),
    ]:
        before = whole(layer.state_dict())
        with pytest.raises(ValueError, match=message):
            parallel.load(tmp_path / "model", layer)
        assert_close(layer.state_dict(), before, limit=0)
    with pytest.raises(ValueError, match="saved without an optimiser"):
        parallel.load(tmp_path / "model", layer, torch.optim.Adam(layer.parameters()))


def test_tied_weights_stay_tied_and_can_be_saved(tmp_path):
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Embedding(5, 4), MoE(4, 4, 2, 1), torch.nn.Linear(4, 5))
    model[2].weight = model[0].weight
    parallel.initialize(model, "cpu")
    assert model[2].weight is model[0].weight
    before = whole(model.state_dict())
    parallel.save(tmp_path / "model", model)
    model[0].reset_parameters()
    parallel.load(tmp_path / "model", model)
    assert_close(model.state_dict(), before, limit=0)


def decoder(preset):
    torch.manual_seed(3)
    return Decoder(new_config(with_presets({"model": {"depth": 2}}, preset=preset)).model, 50)


def initialized(preset, shape):
    with torch.device("meta"):
        model = decoder(preset)
    parallel.shard(model, mesh_of(shape))
    parallel.initialize(model, "cpu")
    return whole(model.state_dict())


@pytest.mark.parametrize("preset", [name for name in PRESETS if "dense" not in name])
def test_initial_weights_are_those_of_one_process(on_ranks, preset):
    for shape in ((2,), (4,), (2, 2)):
        assert_close(
            on_ranks(math.prod(shape), initialized, preset, shape)[-1], decoder(preset).state_dict(), 0
        )


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        local = result._local_tensor if isinstance(result, DTensor) else result
        if type(local) is torch.Tensor and not local.is_meta:  # a view of a mapped file is not held
            self.size = max(self.size, 0 if function.is_view or "set_" in str(function) else local.numel())
        return result


def largest_tensor_held(path):
    with LargestTensor() as largest:
        layer = MoE(64, 64, EXPERTS, 2, device="meta")
        parallel.shard(layer, mesh_of((4,)))
        parallel.initialize(layer, "cpu")
        parallel.load(path, layer)
        parallel.save(path.with_name("again"), layer)
        parallel.load(path.with_name("again"), layer)
    return largest.size / layer.experts.w_in.numel()


def test_no_rank_ever_holds_all_the_experts(on_ranks, tmp_path):
    parallel.save(tmp_path / "model", MoE(64, 64, EXPERTS, 2))
    assert on_ranks(4, largest_tensor_held, tmp_path / "model") == [1 / 4] * 4


def test_metadata_that_is_no_text_is_named(tmp_path):
    with pytest.raises(TypeError, match="'step' is int"):
        parallel.save(tmp_path / "model", torch.nn.Linear(2, 2), metadata={"step": 5})
