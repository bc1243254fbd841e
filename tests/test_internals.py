"""What Turnout assumes of each private name of torch and transformers. A failure names the one that broke."""

import ast
import ctypes
import pickle
import re
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import disk_offload
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, BertConfig, GenerationConfig, ViTConfig

import turnout
from tests.hf.families import tiny_config, tiny_model
from turnout import _torch_internals as in_torch
from turnout.hf import internals as in_transformers

SOURCE = Path(turnout.__file__).parent
MODULES = (in_torch, in_transformers)


def during(call, question):
    """What `question` answers inside the function that `call` is given."""
    answers = []
    call(lambda x: answers.append(question()) or 2 * x)
    return answers[0]


def test_any_autocast_enabled():
    with torch.autocast("cpu"):
        assert in_torch.any_autocast_enabled()
    assert not in_torch.any_autocast_enabled()


def test_assert_on_device():
    with pytest.raises(RuntimeError, match="our words"):
        in_torch.assert_on_device(torch.tensor(False), "our words")


def test_forward_grad_enabled():
    x = torch.ones(1, requires_grad=True)
    assert not during(lambda f: checkpoint(f, x, use_reentrant=True), in_torch.forward_grad_enabled)
    assert torch.no_grad()(in_torch.forward_grad_enabled)()


def test_is_batched_gradient():
    x, answers = torch.ones(2, requires_grad=True), []
    (y := 2 * x).register_hook(lambda grad: answers.append(in_torch.is_batched_gradient(grad)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True, retain_graph=True)
    torch.autograd.grad(y, x, torch.ones(2))
    assert answers == [True, False]


def test_in_backward_and_running_node_number_and_next_node_number():
    number, answers = in_torch.next_node_number(), []
    y = 2 * torch.ones(1, requires_grad=True)
    y.grad_fn.register_prehook(
        lambda _: answers.append((in_torch.in_backward(), in_torch.running_node_number()))
    )
    y.backward()
    assert answers == [(True, number)]
    assert not in_torch.in_backward()


def test_foreach_norm_and_foreach_multiply_():
    in_torch.foreach_multiply_(tensors := [torch.ones(4).half()], torch.tensor(3.0))
    (norm,) = in_torch.foreach_norm(tensors, 2, torch.float32)
    assert (norm.item(), norm.dtype) == (6, torch.float32)


def test_tree_leaves_and_tree_map_only():
    assert in_torch.tree_leaves(in_torch.tree_map_only(int, str, {"a": (1, [2.0])})) == ["1", 2.0]


def test_make_wrapper_subclass_and_no_torch_function_and_converting_copy_and_mutates():
    class Spy(torch.Tensor):
        __torch_function__ = in_torch.NO_TORCH_FUNCTION
        __torch_dispatch__ = classmethod(lambda cls, operation, *_: seen.append(operation) or torch.ones(2))

    seen = []
    in_torch.make_wrapper_subclass(Spy, (2,), (1,), dtype=torch.float16).float()
    assert seen == [in_torch.CONVERTING_COPY]
    assert [in_torch.mutates(op) for op in (torch.ops.aten.add_.Tensor, seen[0])] == [True, False]


def test_compiled_module_and_wrapper_attributes():
    layer = nn.Linear(1, 1)
    assert getattr(torch.compile(layer), in_torch.COMPILED_MODULE) is layer
    assert dict(checkpoint_wrapper(layer).named_children()).keys() < set(in_torch.WRAPPER_ATTRIBUTES)


def test_is_transformed_and_is_observed():
    assert during(lambda f: torch.func.grad(f)(torch.ones(())), in_torch.is_transformed)
    with forward_ad.dual_level():
        assert in_torch.is_transformed()
    with FlopCounterMode(display=False):
        assert in_torch.is_observed()
    assert not in_torch.is_observed()


def test_in_autograd_function():
    x = torch.ones(1, requires_grad=True)
    assert during(lambda f: checkpoint(f, x, use_reentrant=True), in_torch.in_autograd_function)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not in_torch.in_autograd_function()


def test_count_flops_reaches_a_counter_that_is_already_running():
    @torch.library.custom_op("turnout_tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    with FlopCounterMode(display=False) as counter:
        in_torch.count_flops(doubled, len)
        assert doubled(torch.ones(7)).tolist() == [2] * 7
    assert counter.get_total_flops() == 7


def test_never_lets_a_watched_model_be_pickled():
    model = tiny_model("mixtral")
    with turnout.watch(model):
        twin = pickle.loads(pickle.dumps(model))
    tokens = torch.ones(1, 2, dtype=torch.int64)
    assert torch.equal(twin.generate(tokens, max_new_tokens=2), model.generate(tokens, max_new_tokens=2))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_hooks(kind):
    with getattr(layer := nn.Linear(1, 1), f"register_{kind}_hook")(print):
        assert in_torch.has_hooks(layer)
    assert not in_torch.has_hooks(layer)


def test_set_attention_implementation():
    in_transformers.set_attention_implementation((model := tiny_model("mixtral")).config, "eager")
    assert model(torch.arange(3)[None], output_attentions=True).attentions[0].shape == (1, 2, 3, 3)


def test_in_checkpoint():
    assert during(lambda f: checkpoint(f, torch.ones(1), use_reentrant=False), in_torch.in_checkpoint)
    assert not in_torch.in_checkpoint()


def test_side_effects_in_checkpoints():
    with in_torch.side_effects_in_checkpoints():  # it raises for an option that torch does not have
        assert torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint


def test_extension_file():
    assert hasattr(ctypes.CDLL(in_torch.EXTENSION_FILE), "torch_parallel_for")


def test_onednn_has_bfloat16():
    assert isinstance(in_torch.onednn_has_bfloat16(), bool)


def test_hide_from_ddp_and_is_managed_by_fsdp_and_collective_device():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        in_torch.hide_from_ddp(layer := nn.Linear(1, 1), ["bias"])
        assert "bias" in nn.parallel.DistributedDataParallel(layer).parameters_to_ignore
        assert in_torch.collective_device(None).type == "cpu"
        model = fully_shard(nn.Sequential(nn.Linear(1, 1)), mesh=dist.init_device_mesh("cpu", (1,)))
        assert [in_torch.is_managed_by_fsdp(module) for module in (model[0], layer)] == [True, False]
    finally:
        dist.destroy_process_group()


def test_rebind_hooked_forward():
    layer = add_hook_to_module(nn.Identity(), ModelHook())
    layer.__class__ = nn.Tanh
    in_torch.rebind_hooked_forward(layer)
    assert layer(torch.tensor(100.0)) == 1


def test_report_stopping_and_replaced():
    model, calls = tiny_model("mixtral"), []
    with ExitStack() as stack:
        in_transformers.report_stopping(
            model, lambda make, *args, **kwargs: calls.append(1) or make(*args, **kwargs), stack
        )
        model.generate(torch.ones(1, 2, dtype=torch.int64), max_new_tokens=1)
    assert calls == [1]
    assert hasattr(model, "_valid_auto_compile_criteria")
    assert "_get_stopping_criteria" not in vars(model)


def test_use_turnout_experts_and_uses_turnout_experts_and_build_like():
    model = tiny_model("mixtral")
    experts = model.model.layers[0].mlp.experts
    assert not in_transformers.uses_turnout_experts(experts)
    in_transformers.use_turnout_experts(experts)
    assert model.config.get_text_config()._experts_implementation == "turnout"
    other = in_transformers.build_like(model, tiny_config("mixtral", num_local_experts=3))
    experts = other.model.layers[0].mlp.experts
    assert len(experts.down_proj) == 3
    assert in_transformers.uses_turnout_experts(experts)


def test_stopping_at_once():
    deferring = getattr(in_transformers.generation, "DeferredStopCheck", None)
    arguments = (torch.device("mps"), None, False, False)
    with in_transformers.stopping_at_once():
        assert not (deferring and deferring.is_supported(*arguments))
    assert not deferring or deferring.is_supported(*arguments)


def test_implementation_name_and_backend_named_by_and_unmoved_arguments():
    model = tiny_model("mixtral")
    model.set_experts_implementation(in_transformers.implementation_name("triton"))
    in_transformers.use_turnout_experts(experts := model.model.layers[0].mlp.experts)
    assert experts.config._experts_implementation == "turnout_triton"
    assert in_transformers.backend_named_by(experts) == "triton"
    assert {"cache", "past_key_values"} & set(in_transformers.unmoved_arguments(model))


def test_apply_gate_and_has_default_gate_and_post_expert_norm_and_is_expert_parallel():
    plain, other = (tiny_model(family).model.layers[0].mlp.experts for family in ("mixtral", "gpt_oss"))
    gate, up = torch.randn(2, 3, 4)
    torch.testing.assert_close(
        in_transformers.apply_gate(plain, torch.cat([gate, up], 1)), plain.act_fn(gate) * up
    )
    assert [in_transformers.has_default_gate(experts) for experts in (plain, other)] == [True, False]
    assert in_transformers.post_expert_norm(plain) is None
    assert not in_transformers.is_expert_parallel(plain)


def test_class_built_by():
    built = [
        in_transformers.class_built_by(AutoModelForCausalLM, config) for config in (BertConfig(), ViTConfig())
    ]
    assert built == ["BertLMHeadModel", None]


def test_configs_read_by(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with in_transformers.configs_read_by(lambda _: {"top_k": 7, "limit": {"__float__": "Infinity"}}):
        assert BertConfig.from_pretrained(tmp_path).limit == float("inf")
        assert GenerationConfig.from_pretrained(tmp_path, "config.json").top_k == 7
    assert not hasattr(BertConfig.from_pretrained(tmp_path), "limit")


def test_stays_in_float32():
    model = tiny_model("deepseek_v3")
    assert in_transformers.stays_in_float32(model, "model.layers.1.mlp.gate.e_score_correction_bias")
    assert not in_transformers.stays_in_float32(model, "model.embed_tokens.weight")


def test_overflows_in_float16():
    model = tiny_model("gpt_oss")
    assert in_transformers.overflows_in_float16(model, "model.norm.weight")
    assert not in_transformers.overflows_in_float16(model, "model.embed_tokens.weight")


def test_conversions_of_and_its_matches():
    names = [f"model.layers.0.block_sparse_moe.experts.{n}.w{w}.weight" for w in (3, 1) for n in (10, 2)]
    (conversion,) = in_transformers.conversions_of(tiny_model("mixtral"), [*names, "unused"])
    assert conversion.stacks_experts
    assert conversion.sources == [[names[3], names[2]], [names[1], names[0]]]
    gate, up = torch.randn(2, 2, 3, 4)
    made = conversion.apply([list(gate), list(up)])
    torch.testing.assert_close(made, {"model.layers.0.mlp.experts.gate_up_proj": torch.cat([gate, up], 1)})


def test_offload_index(tmp_path):
    assert set(
        in_transformers.offload_index(disk_offload(nn.Sequential(nn.Linear(1, 1)), tmp_path, "cpu")[0])
    ) == {"0.weight", "0.bias"}


def test_module_contents_forward_hooks_and_the_converting_method():
    module = nn.Sequential(nn.BatchNorm1d(1))
    held = [list(vars(one)[name]) for one in (module, module[0]) for name in in_torch.MODULE_CONTENTS]
    assert held[:4] == [[], [], ["0"], ["weight", "bias"]]
    assert "running_mean" in held[4]
    module.register_forward_pre_hook(print, with_kwargs=True)
    module.register_forward_hook(repr)
    assert [list(vars(module)[name].values()) for name in in_torch.FORWARD_HOOKS] == [[print], [repr]]
    setattr(module[0], in_torch.CONVERTING_METHOD, (converted := []).append)
    module.half()
    assert converted


@pytest.mark.parametrize("when", ["forward_pre", "forward"])
def test_has_global_hooks(when):
    with getattr(nn.modules.module, f"register_module_{when}_hook")(print):
        assert in_torch.has_global_hooks()
    assert not in_torch.has_global_hooks()


def test_without_function_modes():
    with torch.device("meta"), in_torch.without_function_modes():  # the first is such a mode
        assert torch.ones(1).is_cpu


def test_cache_names():
    assert len(set(tiny_model("mixtral")(torch.ones(1, 1).long())) & set(in_transformers.CACHE_NAMES)) == 1


def test_attention_implementation():
    (model := tiny_model("mixtral")).set_attn_implementation("eager")
    assert in_transformers.attention_implementation(model.config) == "eager"


def test_is_output_recorder_and_is_recording_routers():
    model, answers = tiny_model("mixtral"), []
    router = model.model.layers[0].mlp.gate
    router.register_forward_hook(lambda *_: answers.append(in_transformers.is_recording_routers()))
    for wanted in (True, False):
        model(torch.ones(1, 1).long(), output_router_logits=wanted)
    assert answers == [True, False]
    assert list(map(in_transformers.is_output_recorder, router._forward_hooks.values())) == [False, True]


def test_every_name_has_a_test():
    tests = " ".join(name for name in globals() if name.startswith("test_"))
    for module in MODULES:
        text = Path(module.__file__).read_text(encoding="utf-8")
        names = [
            name for pair in re.findall(r"^(?:def )?(\w+)(?:, (\w+))?(?:\(| =)", text, re.M) for name in pair
        ]
        assert [name for name in names if name.lower() not in tests] == []


def test_no_other_module_uses_a_private_name_of_another_library():
    """A private attribute is Turnout's own if some class of Turnout's defines it."""
    trees = {path: ast.parse(path.read_bytes()) for path in SOURCE.rglob("*.py")}
    used, defined = {}, {"_asdict", "_replace", "_fields"}  # those of a NamedTuple are public
    for path, tree in trees.items():
        if str(path) in [module.__file__ for module in MODULES]:
            continue
        for node in ast.walk(tree):
            match node:
                case (
                    ast.FunctionDef(name) | ast.Name(name, ast.Store()) | ast.Attribute(_, name, ast.Store())
                ):
                    defined.add(name)
                case ast.Attribute(_, name) if re.fullmatch("_[^_].*", name):
                    used[name] = path.name
                case ast.ImportFrom(module, names) if not module.startswith(("turnout", "__")):
                    parts = [*module.split("."), *(alias.name for alias in names)]
                    used |= {f"{module}: {part}": path.name for part in parts if part.startswith("_")}
    assert {name: file for name, file in used.items() if name not in defined} == {}
