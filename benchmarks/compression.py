"""What pruning, quantising, searching and healing do to Granite's perplexity."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from torch import nn

import turnout
from benchmarks.protocol import CONTEXT, PAGE, Bench, in_float32, protocol_arguments
from benchmarks.tables import Table, replace_section
from turnout.compress.candidates import Freedom
from turnout.compress.metrics import qualities
from turnout.compress.pipeline import Compression, Even, Search
from turnout.compress.search import Space
from turnout.compress.sensitivity import sites_for_scoring
from turnout.formats.fp8 import BLOCK
from turnout.formats.layouts import layout_of
from turnout.model.sizes import weight_bytes
from turnout.model.tensors import copied
from turnout.surgery.experts import expert_layers
from turnout.surgery.quantize import dense_weights
from turnout.train.distillation import Distillation, usual_learning_rate

FORMATS = (None, "int8", "int4")
FREEDOM = Freedom(FORMATS, FORMATS, top_k=False, cache_tokens=4096)
BUDGETS, HEALING_STEPS = (0.40, 0.28), 32
KEEP = Even(experts=0.75)

Figures = dict[str, float]


def measured(bench: Bench, key: str, make: Callable[[], nn.Module]) -> Figures:
    def measure() -> Figures:
        model, held_out = make(), bench.steps.samples.held_out
        before, after = qualities([bench.remembering, in_float32(model)], held_out, lambda tokens: None)
        share = weight_bytes(model) / weight_bytes(bench.parent)
        return {
            "parent": before.perplexity,
            "ratio": after.perplexity / before.perplexity,
            "kl": after.kl,
            "bytes": share,
        }

    return bench.kept(key, measure)


def compressed(
    bench: Bench, request: Even | Search, rule: str = "sum", steps: int = 0, rank: int = 0
) -> nn.Module:
    rate = usual_learning_rate(bench.source, None)
    healing = (
        Distillation(steps, 1, CONTEXT, rate, divergence="forward", freeze_experts=True, rank=rank)
        if steps
        else None
    )
    steps = bench.steps if rule == "sum" else replace(bench.steps, rule=rule)
    compression = Compression(bench.parent, steps, healing)
    if isinstance(request, Even):
        compression.evenly(request)
    else:
        compression.search(request, Space.of(bench.parent, request.freedom))
    return compression.model


CHANGES: dict[str, Callable[[Bench], nn.Module]] = {
    "`--keep-experts 0.75`": lambda bench: compressed(bench, KEEP),
    "`--keep-experts 0.75 --saliency reap`": lambda bench: compressed(bench, KEEP, "reap"),
    "`--keep-experts 0.75 --saliency frequency`": lambda bench: compressed(bench, KEEP, "frequency"),
    f"`--keep-experts 0.75 --heal {HEALING_STEPS}`": lambda bench: compressed(
        bench, KEEP, steps=HEALING_STEPS
    ),
    "`--bits 8`": lambda bench: compressed(bench, Even(format="int8")),
    "`--bits mxfp8`": lambda bench: compressed(bench, Even(format="mxfp8")),
    "`--bits 4`": lambda bench: compressed(bench, Even(format="int4")),
    "int4 without GPTQ, by `turnout.quantize`": lambda bench: turnout.quantize(copied(bench.parent)),
}


def even_choices(parent: nn.Module, limit: int) -> Iterator[Even]:
    """Those that fit, and that no other that fits matches in experts, width and both formats.

    Only those that keep four fifths of the experts' weights: a quarter less costs more than any of them.
    """
    layers, dense = expert_layers(parent), [weight.tensor for weight in dense_weights(parent)]
    (count, d_model, width), wide = layers[0].bank.w_out.shape, parent.dtype.itemsize
    rest = (
        weight_bytes(parent)
        - sum(one.nbytes for one in dense)
        - len(layers) * 3 * count * d_model * width * wide
    )

    def size(experts: int, hidden: int, bits: int, dense_bits: int) -> int:
        def row(format: str | None, inputs: int) -> int:
            return layout_of(format).row_bytes(inputs) if format else inputs * wide

        expert = 2 * hidden * row(FORMATS[-bits], d_model) + d_model * row(FORMATS[-bits], hidden)
        others = sum(len(one) * row(FORMATS[-dense_bits], one.shape[1]) for one in dense)
        return rest + len(layers) * (experts * expert - (count - experts) * d_model * wide) + others

    ranks = range(1, len(FORMATS) + 1)  # from the narrowest format
    fitting = [
        one
        for one in product(range(1, count + 1), range(BLOCK, width + 1, BLOCK), ranks, ranks)
        if size(*one) <= limit
    ]
    for own in fitting:
        is_matched = any(other != own and all(map(int.__ge__, other, own)) for other in fitting)
        if not is_matched and own[0] * own[1] >= 0.8 * count * width:
            yield Even(own[0] / count, own[1] / width, FORMATS[-own[2]], FORMATS[-own[3]])


def described(parent: nn.Module, choice: Even) -> str:
    layer = expert_layers(parent)[0]
    experts = f"{choice.experts * layer.num_experts:.0f} experts of width {choice.width * layer.d_hidden:.0f}"
    dense = f"in {choice.dense}" if choice.dense else "unquantised"
    return f"{experts} in {choice.format}, dense weights {dense}"


def search_row(bench: Bench, share: float) -> list[str]:
    limit = int(share * Space.of(bench.parent, FREEDOM).size.bytes)
    search = measured(
        bench, f"search {share}", lambda: compressed(bench, Search({"bytes": lambda _: limit}, FREEDOM))
    )
    evens = {}
    for choice in even_choices(bench.parent, limit):
        name = described(bench.parent, choice)
        evens[name] = measured(bench, name, lambda choice=choice: compressed(bench, choice))
        print(name, evens[name], flush=True)
    name, even = min(evens.items(), key=lambda item: item[1]["ratio"])
    added = (search["ratio"] - 1) / (even["ratio"] - 1)
    return [f"{share:.0%}", *cells(search), f"{name} ({len(evens)} tried)", *cells(even), f"{added:.2f}×"]


def cells(figures: Figures) -> list[str]:
    return [f"{figures['ratio']:.3f}×", f"{figures['kl']:.4f}"]


def heal(benches: dict[str, Bench], steps: int, rank: int) -> None:
    for name, bench in benches.items():
        make = partial(compressed, bench, KEEP, steps=steps, rank=rank)
        print(name, *cells(measured(bench, f"{steps} steps of rank {rank}", make)), flush=True)


def main() -> None:
    parser = protocol_arguments(__doc__)
    parser.add_argument("--only", choices=["changes", "search", "healing"])
    parser.add_argument("--heal", type=int, default=75, help="the steps of --only healing")
    parser.add_argument("--heal-rank", type=int, default=8)
    options = parser.parse_args()
    benches = Bench.on_each_text(options)
    if options.only == "healing":
        heal(benches, options.heal, options.heal_rank)
        return
    for bench in benches.values():  # the search's pass records all that the others need
        bench.steps.calibration(
            bench.parent, sites_for_scoring(bench.parent, Space.of(bench.parent, FREEDOM).parts)
        )
    if options.only != "search":
        columns = (f"{figure} on {name}" for name in benches for figure in ("perplexity", "KL"))
        table = Table(["compression", "size, as a share of the parent's", *columns])
        for label, change in CHANGES.items():
            rows = [
                measured(bench, label, lambda bench=bench, change=change: change(bench))
                for bench in benches.values()
            ]
            table.add([label, f"{rows[0]['bytes']:.1%}", *(cell for row in rows for cell in cells(row))])
        own = (cell for row in rows for cell in (f"{row['parent']:.2f}", ""))
        table.add(["none: the parent's own perplexity", "100%", *own])
        if options.write:
            replace_section("changes", str(table), PAGE)
    if options.only != "changes":
        header = ["text", "`--budget`", "search: perplexity", "search: KL", "best uniform setting"]
        table = Table([*header, "uniform: perplexity", "uniform: KL", "added perplexity, search ÷ uniform"])
        for (name, bench), share in product(benches.items(), BUDGETS):
            table.add([name, *search_row(bench, share)])
        if options.write:
            replace_section("search", str(table), PAGE)


if __name__ == "__main__":
    main()
