"""The private names of transformers and accelerate that Turnout uses. See tests/test_internals.py."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.generation import utils as generation
from transformers.integrations.moe import _default_apply_gate
from transformers.utils import output_capturing

CACHE_NAMES = ("cache", "past_key_values")  # the argument was renamed after transformers 5.17


@contextmanager
def replaced(holder: object, name: str, value: object) -> Iterator[None]:
    """Temporarily override an attribute of one object, for the length of a `with` block."""
    attributes = vars(holder)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def _never(*_: Any, **__: Any) -> bool:
    """Return False. Unlike a lambda, it lets a watched model be pickled."""
    return False


def report_stopping(model: Any, wrap: Callable[..., Any], stack: ExitStack) -> None:
    """Make `generate` build its stopping criteria with wrap(original_builder, ...) until `stack` unwinds."""
    make_criteria = partial(wrap, model._get_stopping_criteria)
    stack.enter_context(replaced(model, "_get_stopping_criteria", make_criteria))
    # On a GPU it would replay a CUDA graph, and each step would overwrite what the last published.
    stack.enter_context(replaced(model, "_valid_auto_compile_criteria", _never))
    stack.enter_context(stopping_at_once())


def stopping_at_once() -> AbstractContextManager[object]:
    """Keep `generate` from taking one more step after all rows have ended, as it does on MPS."""
    deferring = getattr(generation, "DeferredStopCheck", None)  # older releases have none
    return patch.object(deferring, "is_supported", lambda *_, **__: False) if deferring else nullcontext()


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    config._attn_implementation = name


def is_output_recorder(hook: object) -> bool:
    """Whether this is a hook that transformers leaves on a module once it has been asked for its outputs."""
    return getattr(hook, "__module__", None) == output_capturing.__name__


def is_recording_routers() -> bool:
    """Whether the pass that is running has been asked for the routers' logits."""
    return "router_logits" in (output_capturing._active_collector.get() or ())


def implementation_name(backend: str) -> str:
    return "turnout" if backend == "auto" else f"turnout_{backend}"


def use_turnout_experts(experts: Any, backend: str = "auto") -> None:
    """Switch one experts module to Turnout's kernels. "auto" keeps a back end that was asked for by name."""
    if backend != "auto" or not uses_turnout_experts(experts):
        experts.config._experts_implementation = implementation_name(backend)  # each may have its own config


def backend_named_by(experts: nn.Module) -> str | None:
    """The back end that an experts module asks for, or None if it runs on transformers' own code."""
    name = getattr(getattr(experts, "config", None), "_experts_implementation", None)
    library, _, backend = str(name).partition("_")
    return (backend or "auto") if library == "turnout" else None


def uses_turnout_experts(experts: nn.Module) -> bool:
    return backend_named_by(experts) is not None


def is_expert_parallel(experts: nn.Module) -> bool:
    return bool(getattr(experts, "_is_expert_parallel", False))


def apply_gate(experts: Any, rows: Tensor) -> Tensor:
    return experts._apply_gate(rows)


def has_default_gate(experts: Any) -> bool:
    """Whether the experts use transformers' default GLU activation: act_fn(gate half) * up half."""
    return getattr(experts._apply_gate, "__func__", None) is _default_apply_gate


def post_expert_norm(experts: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    return experts._apply_post_expert_norm if getattr(experts, "has_post_expert_norm", False) else None


def build_like(model: Any, config: Any) -> nn.Module:
    """Build a model of the same class from another config."""
    return type(model)._from_config(config, experts_implementation="turnout")


def class_built_by(loader: Any, config: Any) -> str | None:
    """The name of the class that an Auto class builds for this config, if it takes the config."""
    mapping = loader._model_mapping
    return getattr(mapping[type(config)], "__name__", "") if type(config) in mapping else None


@contextmanager
def configs_read_by(read: Callable[[str], Any]) -> Iterator[None]:
    """Make transformers parse config.json and generation_config.json with `read`, inside a `with` block."""
    decode = PreTrainedConfig._decode_special_floats
    with (
        patch.object(PreTrainedConfig, "_dict_from_json_file", staticmethod(lambda file: decode(read(file)))),
        patch.object(GenerationConfig, "_dict_from_json_file", staticmethod(read)),
    ):
        yield


def stays_in_float32(model: nn.Module, tensor_name: str) -> bool:
    return any(part in tensor_name for part in getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def overflows_in_float16(model: nn.Module, tensor_name: str) -> bool:
    """Whether `from_pretrained` keeps this tensor in float32 when it loads the others in float16."""
    return any(part in tensor_name for part in getattr(model, "_keep_in_fp32_modules", None) or ())


def unmoved_arguments(model: Any) -> list[str]:
    """The arguments of a layer, such as the KV cache, that must not be copied to its device."""
    return list(model._skip_keys_device_placement or ())


def offload_index(module: Any) -> dict[str, dict[str, str]]:
    """The file and key of each tensor that accelerate has left on disk, from a module that has some."""
    return module._hf_hook.weights_map.dataset.index


def _matches(model: Any, steps: list[Any], names: Iterable[str]) -> Iterator[tuple[str, str, str | None]]:
    """Yield each name that the model loads, the model's name for it, and the converter's pattern, if any."""
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    prefix, state = model.base_model_prefix, model.state_dict()
    for name in sorted(names, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        if target in state:
            yield name, target, pattern


class Conversion(NamedTuple):
    """How transformers makes a model's tensor `target`, and maybe some beside it, from a checkpoint's.

    Attributes:
        sources: the checkpoint's names, in groups such as all the experts' gate projections.
        apply: takes the tensors of those groups, and returns the model's by name.
        stacks_experts: whether it only stacks each group, and puts the groups' rows one above the other.
    """

    target: str
    sources: list[list[str]]
    apply: Callable[[list[list[Tensor]]], dict[str, Tensor]]
    stacks_experts: bool = False


def conversions_of(model: Any, names: Iterable[str]) -> list[Conversion]:
    """List what `from_pretrained` does with the tensors of these names, so that it can be done one by one."""
    steps = get_model_conversion_mapping(model)
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    converter_of: dict[Any, Any] = {pattern: step for step in converters for pattern in step.source_patterns}
    by_target: dict[str, dict[str | None, list[str]]] = {}
    for name, target, pattern in _matches(model, steps, names):
        by_target.setdefault(target, {}).setdefault(pattern, []).append(name)

    def conversion(target: str, groups: dict[str | None, list[str]]) -> Conversion:
        if None in groups:
            return Conversion(target, [groups[None]], lambda tensors: {target: tensors[0][0]})
        converter = converter_of[next(iter(groups))]
        patterns = [pattern for pattern in converter.source_patterns if pattern in groups]

        def apply(tensors: list[list[Tensor]]) -> dict[str, Tensor]:
            (fresh := deepcopy(converter)).collected_tensors.update(zip(patterns, tensors, strict=True))
            made = fresh.convert(target, model=model, config=model.config)
            return {name: one[0] if isinstance(one, list) else one for name, one in made.items()}

        operations = [
            (type(operation), getattr(operation, "dim", None)) for operation in converter.operations
        ]
        stacking = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
        return Conversion(
            target, [groups[key] for key in patterns], apply, operations in (stacking, stacking[:1])
        )

    return [conversion(*entry) for entry in by_target.items()]


class CheckpointLayout:
    """How transformers matches the tensors that a checkpoint names with those of a model.

    Attributes:
        loaded: the checkpoint's names that the model loads.
        renamed: the checkpoint's name for each of the model's tensors that is loaded whole.
    """

    def __init__(self, model: Any, names: Sequence[str]) -> None:
        self._model = model
        self.loaded = {name: None for name, _, _ in self._matched(names)}
        # Again, since a conversion that only the other tensors need must not count as used.
        matches = list(self._matched(self.loaded))
        self.renamed = {target: name for name, target, pattern in matches if pattern is None}
        self._used = (
            [conversion for conversion in self._conversions if conversion.was_used()] if names else None
        )

    def _matched(self, names: Iterable[str]) -> Iterator[tuple[str, str, str | None]]:
        self._conversions = get_model_conversion_mapping(self._model)
        return _matches(self._model, self._conversions, names)

    def split(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Undo the fusing and renaming of some of the model's tensors."""
        with replaced(self._model, "_weight_conversions", self._used):
            return loading.revert_weight_conversion(self._model, tensors)
