"""The audit's estimate of what pruning loses, beside real pruning of Granite."""

from pathlib import Path

import torch
from torch import Tensor

import turnout
from benchmarks.compression import cells, measured
from benchmarks.protocol import CALIBRATION_TOKENS, CONTEXT, Bench, protocol_arguments
from benchmarks.tables import Table, replace_section
from turnout.audit.measure import audit_model
from turnout.compress.pipeline import Compression, Even
from turnout.data.text import find_domains

PAGE = Path("docs/audit.md")


@torch.no_grad()
def held_out_gates(bench: Bench) -> dict[str, Tensor]:
    """Each expert's share of its layer's gates in the original model, on text that nothing was chosen on."""
    with turnout.watch(bench.parent) as seen:
        for tokens in bench.steps.samples.held_out:
            bench.parent(tokens, logits_to_keep=1)
    shares = {}
    for name, passes in seen.routings.items():
        sums = sum(
            one.experts.flatten().bincount(one.gates.flatten().double(), one.num_experts) for one in passes
        )
        shares[name] = sums / sums.sum()
    return shares


def main() -> None:
    options = protocol_arguments(__doc__, PAGE).parse_args()
    lost = ["routed weight lost, as the audit estimates it", "really lost, on held-out text"]
    table = Table(["text", "experts kept", *lost, "perplexity over the original's", "KL"])
    for name, bench in Bench.on_each_text(options).items():
        domains = find_domains([bench.steps.folder / "start.txt"])
        sizes = {"max_tokens": CALIBRATION_TOKENS, "context": CONTEXT}
        estimate = audit_model(bench.source, domains, **sizes, text_arguments=[]).source.pruning
        gates = held_out_gates(bench)
        for cut in estimate.cuts:
            (pruned := Compression(bench.parent, bench.steps)).evenly(Even(experts=cut.keep))
            assert list(map(len, pruned.kept.values())) == cut.experts
            really = 1 - sum(gates[layer][kept].sum() for layer, kept in pruned.kept.items()) / len(gates)
            quality = measured(bench, f"keep {cut.keep}", lambda model=pruned.model: model)
            table.add([name, f"{cut.keep:.0%}", f"{cut.lost_weight:.1%}", f"{really:.1%}", *cells(quality)])
    if options.write:
        replace_section("pruning", str(table), PAGE)


if __name__ == "__main__":
    main()
