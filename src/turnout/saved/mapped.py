"""Loading a transformers checkpoint as memory-mapped tensors, so that the model may exceed the RAM."""

import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub import cached_assets_path
from torch import Tensor, nn

from turnout._units import in_bytes
from turnout.formats.foreign import SplitMXFP4
from turnout.formats.fp8 import BLOCK
from turnout.formats.layouts import layout_of
from turnout.formats.quantized import PackedWeights, QuantizedTensor, stored_bytes
from turnout.hf import internals, packed
from turnout.hf.folder import ModelFolder
from turnout.hf.quiet import quietly
from turnout.model.tensors import put, saved_tensors
from turnout.saved.spill import concatenated_on_disk, matrices_of, plain_pieces

_SMALL_BYTES = 1 << 16  # norms and biases are not worth a file each


def cache_folder() -> Path:
    """Return the `scratch` of a command that has no --out. The system's temporary folder may be in RAM."""
    return cached_assets_path("turnout")


class MappedCheckpoint:
    """The tensors in a folder's weight files, matched with those of a meta-device model of its config.

    A tensor is used where it lies if it can be. One that must be stacked, repacked or cast is written to
    a temporary file in `scratch`, an expert at a time. MXFP4 and FP8 weights stay packed. With a `scratch`
    of None nothing is read or written, and the tensors are on the meta device.
    """

    def __init__(self, name: str, structure: nn.Module, *, needs_head: bool = True) -> None:
        self._name, self._needs_head = name, needs_head
        with quietly(f"cannot load {name}"):
            (folder := ModelFolder(name)).download_weights()
            self._tensors = folder.tensors()
        self._conversions = internals.conversions_of(structure, self._tensors)
        self.dtype = packed.main_dtype(self._tensors)

    def scratch_bytes(self, meta_model: nn.Module) -> int:
        """Count the bytes that `fill` writes for this model."""
        return sum(size for _, _, size in self._built(meta_model, None))

    def fill(self, meta_model: nn.Module, scratch: Path | None) -> None:
        # Counting also finds any mismatch with the config, before gigabytes are written.
        if scratch and (size := self.scratch_bytes(meta_model)) > (free := shutil.disk_usage(scratch).free):
            advice = "set HF_ASSETS_CACHE" if scratch == cache_folder() else "pass another --out"
            raise OSError(
                f"loading {self._name} needs {in_bytes(size)} of temporary files in {scratch}, and "
                f"{in_bytes(free)} is free: make room, or {advice}"
            )
        tensors = {name: tensor for name, tensor, _ in self._built(meta_model, scratch)}
        for names, placeholder in saved_tensors(meta_model):
            first, *others = [name for name in names if name in tensors] or [""]
            if not first:  # a head that is not needed
                tensors[first] = torch.zeros_like(placeholder, device="cpu" if scratch else "meta")
            put(meta_model, names, tensors[first])
            for name in others if scratch else ():  # like transformers, untie what the files hold apart
                if not torch.equal(tensors[name], tensors[first]):
                    put(meta_model, [name], tensors[name])

    def check_equal(self, meta_model: nn.Module, model: nn.Module, scratch: Path) -> None:
        """Raise unless the files hold exactly the values of `model`, which may be packed."""
        state = model.state_dict()
        for name, tensor, _ in self._built(meta_model, scratch):
            values = tensor.reshape(-1)
            for piece in plain_pieces(state[name], tensor.dtype):
                if not torch.equal(values[: len(piece)], piece):
                    raise ValueError(f"{name} differs once reloaded, so nothing was written")
                values = values[len(piece) :]

    def _built(self, model: Any, scratch: Path | None) -> Iterator[tuple[str, Tensor, int]]:
        """Yield each tensor's name, the tensor, and how many bytes of `scratch` it takes."""
        state, found = model.state_dict(), set()
        for conversion in self._conversions:
            groups = [[self._tensors[name] for name in names] for names in conversion.sources]
            dtype, device = state[conversion.target].dtype, "cpu" if scratch else "meta"
            made: dict[str, Any]
            if conversion.stacks_experts and len({len(group) for group in groups}) == 1:
                made = {conversion.target: list(zip(*groups, strict=True))}
            else:
                # Most conversions dequantise, which must not round to the checkpoint's dtype on the way.
                groups = [
                    [one.to(device, dtype if isinstance(one, PackedWeights) else one.dtype) for one in group]
                    for group in groups
                ]
                with quietly(f"{self._name} does not match its config.json at {conversion.target}"):
                    made = conversion.apply(groups)
            for name, source in made.items():
                if name in state and _shape(source) == state[name].shape:
                    found.add(name)
                    is_in_file = source is groups[0][0]
                    yield name, *_placed(source, _Place(model, name, state[name], scratch), is_in_file)
        lacking = [names[0] for names, _ in saved_tensors(model) if found.isdisjoint(names)]
        if lacking := sorted(name for name in lacking if self._needs_head or not name.startswith("lm_head.")):
            raise mismatch(self._name, lacking)


def mismatch(name: str, lacking: list[str]) -> ValueError:
    return ValueError(
        f"{name} does not match its config.json: {len(lacking)} weights are missing or of another shape, "
        f"such as {lacking[0]}"
    )


# One tensor, or for each expert the matrices that lie one above the other in its stack.
Source = Tensor | list[tuple[Tensor, ...]]


class _Place:
    """What the model wants of one of its tensors, and where that is written."""

    def __init__(self, model: nn.Module, name: str, placeholder: Tensor, scratch: Path | None) -> None:
        owner = model.get_submodule(name.rpartition(".")[0])
        self.shape, self.dtype, self.scratch = placeholder.shape, placeholder.dtype, scratch
        self.takes_packed = isinstance(owner, nn.Linear) or hasattr(owner, "is_concatenated")
        self.is_transposed = bool(getattr(owner, "is_transposed", False))

    def written(self, pieces: Iterable[Tensor], shape: Iterable[int], dtype: torch.dtype) -> Tensor:
        if self.scratch is None:
            return torch.empty(*shape, dtype=dtype, device="meta")
        return concatenated_on_disk(pieces, self.scratch).view(*shape)


def _placed(source: Source, place: _Place, is_in_file: bool) -> tuple[Tensor, int]:
    """Make the model's tensor from the checkpoint's. Also return how many bytes that writes."""
    parts = [part for expert in source for part in expert] if isinstance(source, list) else [source]
    if place.takes_packed and _can_stay_packed(parts, place):
        if is_in_file and isinstance(source, QuantizedTensor) and not place.is_transposed:
            return source.to(place.dtype), 0
        tensor = _packed_on_disk(parts, place)
        return tensor, stored_bytes(tensor)
    if type(source) is Tensor and (
        source.nbytes < _SMALL_BYTES or (is_in_file and source.dtype == place.dtype)
    ):
        return source.to(place.dtype), 0
    pieces = (piece for part in parts for piece in plain_pieces(part, place.dtype))
    return (tensor := place.written(pieces, place.shape, place.dtype)), tensor.nbytes


def _can_stay_packed(parts: list[Tensor], place: _Place) -> bool:
    """Whether these are all in one format, whose blocks the kernel can read along the inputs."""
    if all(isinstance(part, SplitMXFP4) and part.is_transposed == place.is_transposed for part in parts):
        return True
    if not all(isinstance(part, QuantizedTensor) for part in parts):
        return False
    blocks = {_block_shape(part, place)[1] for part in cast(list[QuantizedTensor], parts)}
    inputs = place.shape[-2 if place.is_transposed else -1]
    return len(blocks) == 1 and (min(blocks) % BLOCK == 0 or min(blocks) >= inputs)


def _block_shape(weights: QuantizedTensor, place: _Place) -> tuple[int, int]:
    """The outputs and inputs that share a scale."""
    rows, columns = weights.block_shape
    return (rows, columns) if weights.is_transposed == place.is_transposed else (columns, rows)


def _packed_on_disk(parts: list[Any], place: _Place) -> Tensor:
    """Write packed matrices, or a stack of them, one above the other with a row for each output."""
    *experts, outputs, inputs = place.shape
    outputs, inputs = (inputs, outputs) if place.is_transposed else (outputs, inputs)

    def written(read: Callable[[Any], Tensor], shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        matrices = (matrix for part in parts for matrix in matrices_of(part))
        return place.written(map(read, matrices), (*experts, *shape), dtype)

    if isinstance(parts[0], SplitMXFP4):
        row_bytes = layout_of("MXFP4").row_bytes(inputs)
        blocks = written(lambda matrix: matrix.repacked().packed, (outputs, row_bytes), torch.uint8)
        result = QuantizedTensor(blocks, "MXFP4", inputs, place.dtype)
        return result.mT if place.is_transposed else result

    columns = _block_shape(parts[0], place)[1]
    heights = {part.shape[-1 if place.is_transposed else -2] for part in parts}
    # Where the gate's rows end inside a block, the up rows must still begin a new one: use lower blocks.
    rows = math.gcd(*(_block_shape(part, place)[0] for part in parts), *(heights - {outputs}))

    def turned(matrix: QuantizedTensor, stored: Any) -> Tensor:
        return stored if matrix.is_transposed == place.is_transposed else stored.mT

    def scales_of(matrix: QuantizedTensor) -> Tensor:
        first_rows = torch.arange(0, len(turned(matrix, matrix.packed)), rows)
        return turned(matrix, matrix.scales)[first_rows // _block_shape(matrix, place)[0]]

    values = written(lambda matrix: turned(matrix, matrix.packed), (outputs, inputs), torch.uint8)
    scales = written(scales_of, (-(-outputs // rows), -(-inputs // columns)), torch.float32)
    result = QuantizedTensor(values, "fp8", inputs, place.dtype, block_shape=(rows, columns), scales=scales)
    return result.mT if place.is_transposed else result


def _shape(source: Source) -> tuple[int, ...] | None:
    if isinstance(source, Tensor):
        return source.shape
    first, *others = {tuple(part.shape for part in expert) for expert in source}
    if others or len({shape[1:] for shape in first}) > 1:
        return None
    return (len(source), sum(shape[0] for shape in first), *first[0][1:])
