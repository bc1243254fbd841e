"""LoRA on a real MoE's experts, through Turnout's kernel: with balancing off, on, and the routers frozen."""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import turnout.hf
from benchmarks import machine
from benchmarks.granite import GRANITE
from benchmarks.tables import Table, replace_section

LENGTH, BATCH, HELD_OUT = 128, 4, 32
TARGETS = ["experts.gate_up_proj", "experts.down_proj", "router.weight"]
RUNS = {
    "before fine-tuning": None,
    "balancing off": {"coefficient": 0},
    "coefficient 0.01": {"coefficient": 0.01},
    "coefficient 1": {"coefficient": 1},
    "routers frozen, balancing off": {"coefficient": 0, "freeze_routers": True},
}


@torch.no_grad()
def measure(model: nn.Module, rows: Tensor) -> tuple[float, turnout.Record, Tensor]:
    """The loss, the record, and each token's set of experts as [layers, tokens, top_k]."""
    with turnout.watch(model.eval()) as seen:
        loss = statistics.mean(model(batch, labels=batch).loss.item() for batch in rows.split(BATCH))
    routes = [torch.cat([r.experts.flatten(0, 1) for r in passes]) for passes in seen.routings.values()]
    return loss, seen.record(), torch.stack(routes).sort().values


def run(options: argparse.Namespace, balancing: dict[str, float] | None) -> dict[str, object]:
    def load(**settings: str) -> nn.Module:
        return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16, **settings)

    text = options.text.read_text(encoding="utf-8")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    rows, last_tenth = rows.tensor_split([len(rows) * 9 // 10])
    held_out = last_tenth[:: len(last_tenth) // HELD_OUT][:HELD_OUT]
    model = load(experts_implementation="turnout")
    with tempfile.TemporaryDirectory() as folder:
        if balancing is not None:
            set_seed(0)
            model = get_peft_model(model, LoraConfig(r=4, target_modules=[], target_parameters=TARGETS))
            turnout.hf.speed_up(model)
            arguments = TrainingArguments(
                folder,
                max_steps=options.steps,
                per_device_train_batch_size=BATCH,
                learning_rate=1e-3,
                save_strategy="no",
                disable_tqdm=True,
                use_cpu=True,
            )
            trainer = Trainer(model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in rows])
            turnout.hf.balance(trainer, **balancing)
            trainer.train()
            model.save_pretrained(folder)
        loss, record, routes = measure(model, held_out)
        stock = load() if balancing is None else PeftModel.from_pretrained(load(), folder)
        stock_loss, _, stock_routes = measure(stock, held_out)
    return {"losses": (loss, stock_loss), "record": record, "routes": (routes.numpy(), stock_routes.numpy())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="its last tenth is held out")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--write", action="store_true", help="put the table in docs/performance.md")
    options = parser.parse_args()
    results = {name: run(options, balancing) for name, balancing in RUNS.items()}

    header = [
        "held-out loss",
        "held-out loss in stock PEFT",
        "load-balancing loss",
        "max/mean, mean of layers",
        "max/mean, worst layer",
        "routes changed",
    ]
    table = Table(["run", *header])
    original, on_stock_kernels = results["before fine-tuning"]["routes"]
    for name, result in results.items():
        loads = [layer.max_load for layer in result["record"].layers]
        changed = (result["routes"][0] != original).any(-1).mean()
        figures = (*result["losses"], result["record"].score)
        cells = [
            f"{statistics.mean(loads):.2f}",
            f"{max(loads):.2f}",
            f"{changed:.1%}",
        ]
        table.add([name, *(f"{figure:.3f}" for figure in figures), *cells])
    footer = (
        f"Rounding alone changes {(on_stock_kernels != original).any(-1).mean():.1%} of the routes when the "
        f"untuned model runs on transformers' kernels instead of Turnout's.\n{machine.description()}."
    )
    print(footer)
    if options.write:
        replace_section("fine-tune", f"{table}\n\n{footer}")


if __name__ == "__main__":
    main()
