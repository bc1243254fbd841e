"""LoRA of rank 8 on a real MoE's experts and attention, beside stock transformers with PEFT.

python -m benchmarks.lora step Q4_K_M.gguf                 # one training step of 512 tokens
python -m benchmarks.lora decoding Q4_K_M.gguf             # decoding with an adapter, and without
python -m benchmarks.lora learning Q4_K_M.gguf FOLDER      # held-out loss on generated chats
"""

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import turnout
import turnout.hf
from benchmarks import generation, machine
from benchmarks.granite import GRANITE, english
from benchmarks.tables import Table, replace_section
from benchmarks.timing import medians
from turnout.data.packing import Examples, Rows, ShuffledRows
from turnout.data.text import find_domains
from turnout.finetune.measuring import summed_loss
from turnout.finetune.recipe import Recipe
from turnout.finetune.trainer import schedule_of
from turnout.hf.lora import lay_out_for_decoding
from turnout.hf.lora_targets import lora_config
from turnout.loading import open_model
from turnout.native.fast_path import unchanging
from turnout.saved.models import Loading

TOKENS, RANK, PAGE = 512, 8, Path("docs/fine-tuning.md")
Loss = Callable[[nn.Module, Tensor], Tensor]  # summed over a batch of tokens, positions and targets


def adapted(model: nn.Module) -> nn.Module:
    torch.manual_seed(0)
    return get_peft_model(model, lora_config(model, ["attention", "experts"], RANK))


def stock(dtype: torch.dtype) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(GRANITE, dtype=dtype)


def stock_loss(model: nn.Module, batch: Tensor) -> Tensor:
    tokens, positions, targets = batch.unbind(1)
    logits = model(input_ids=tokens, position_ids=positions, use_cache=False).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")


def stepper(model: nn.Module, loss: Loss) -> Callable[[Tensor, float], None]:
    trained = [weights for weights in model.parameters() if weights.requires_grad]
    optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.99), weight_decay=0, fused=True)

    def step(batch: Tensor, rate: float) -> None:
        (loss(model.train(), batch) / (batch[:, 2] >= 0).sum()).backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()

    return step


def frozen_flops(model: nn.Module) -> float:
    """Count the FLOPs of the frozen GEMMs in a step: forward, and the inputs' gradients."""
    share = model.config.num_experts_per_tok / model.config.num_local_experts
    matrices = (
        (name, weights) for name, weights in model.model.layers.named_parameters() if weights.dim() > 1
    )
    active = sum(weights.numel() * (share if ".experts." in name else 1) for name, weights in matrices)
    return 4 * TOKENS * (active + model.lm_head.weight.numel())


def step(options: argparse.Namespace) -> tuple[Table, str]:
    (tokens,) = english(AutoTokenizer.from_pretrained(GRANITE), 1, TOKENS + 1)
    batch, flops = (
        torch.stack([tokens[:-1], torch.arange(TOKENS), tokens[1:]])[None],
        frozen_flops(stock("auto")),
    )
    fast = {
        "a PEFT script with `speed_up`, bfloat16": (stock(torch.bfloat16), stock_loss),
        "`finetune`, bfloat16": (stock(torch.bfloat16), summed_loss),
        f"`finetune`, {options.gguf.stem}": (turnout.load(options.gguf, dtype=torch.bfloat16), summed_loss),
    }
    steps = {
        f"stock PEFT, {name}": stepper(adapted(stock(getattr(torch, name))), stock_loss)
        for name in options.stock
    }
    for name, (model, loss) in fast.items():
        turnout.hf.speed_up(model := adapted(model))
        steps[name] = stepper(model, loss)
    probes = machine.matmul_probes(torch.bfloat16)
    times = medians(
        {name: lambda one=one: one(batch, 1e-4) for name, one in steps.items()} | probes.ways, options.rounds
    )
    floor, peer = flops / probes.best_rate(times), min(times[name] for name in steps if name not in fast)
    columns = ("seconds per step", "speed-up over stock PEFT", "multiple of the floor")
    table = Table(["implementation and base model", *columns])
    for name, seconds in ({name: times[name] for name in steps} | {"the floor": floor}).items():
        table.add([name, f"{seconds:.2f}", f"{peer / seconds:.1f}×", f"{seconds / floor:.2f}"])
    return table, f"The fastest dense matmul ran at {probes.best_rate(times) / 1e9:.0f} GFLOP/s. "


def decoding_rates(models: list[nn.Module], steps: list[Tensor]) -> list[float]:
    pairs = list(zip(*(generation.passes(model, steps) for model in models), strict=True))
    return [1 / statistics.median(times) for times in zip(*pairs, strict=True)]


@torch.no_grad()
def decoding(options: argparse.Namespace) -> tuple[Table, str]:
    table = Table(
        ["base model", "relative speed in `generate` and `chat`", "relative speed in a Python script"]
    )
    for title, name in {"bfloat16": GRANITE, options.gguf.stem: options.gguf}.items():
        models = [turnout.load(name), adapted(turnout.load(name)).eval()]
        lay_out_for_decoding(models[1])
        steps = [generation.random_tokens(models[0], 1, 1) for _ in range(40 * options.rounds)]
        with unchanging(part for model in models for part in model.modules()):  # as the commands do
            alone, beside = decoding_rates(models, steps)
        checked, checked_beside = decoding_rates(models, steps)
        table.add([title, f"{beside / alone:.0%}", f"{checked_beside / checked:.0%}"])
    return table, ""


def write_chats(folder: Path) -> None:
    """Write chats about an invented railway, which teach a style, some facts and a little arithmetic."""
    draw = random.Random(0)
    towns = [
        "".join(pair) for pair in itertools.product(("Ash", "Brin", "Cal", "Dun"), ("wick", "mere", "ford"))
    ]
    facts = {town: (draw.randint(1, 9), draw.randrange(10, 50, 5), draw.randint(3, 19)) for town in towns}

    def exchange() -> list[dict[str, str]]:
        town, hour, people = draw.choice(towns), draw.randint(6, 21), draw.randint(2, 5)
        platform, minutes, fare = facts[town]
        questions, answer = draw.choice([
            ((f"Where do I catch the {town} train?", f"Which platform is it for {town}?"),
             f"{town} trains leave from platform {platform}."),
            ((f"If I leave at {hour}:00, when am I in {town}?", f"When does the {hour}:00 reach {town}?"),
             f"The ride takes {minutes} minutes, so you reach {town} at {hour}:{minutes}."),
            ((f"What do {people} tickets to {town} cost?", f"How much for {people} of us to {town}?"),
             f"One ticket is {fare} crowns, so {people} come to {people * fare} crowns."),
        ])  # fmt: skip
        farewell = draw.choice(("Mind the gap!", "Safe travels!", "All aboard!"))
        turns = {"user": draw.choice(questions), "assistant": f"{answer} {farewell}"}
        return [{"role": role, "content": text} for role, text in turns.items()]

    system = {"role": "system", "content": "You work at the ticket desk."}
    for name, count in {"train": 400, "held": 40}.items():
        rows = ({"messages": [system, *exchange(), *exchange()]} for _ in range(count))
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8"
        )


def rows_of(file: Path, *, packed: bool) -> Rows:
    tokenizer = open_model(GRANITE, Loading("cpu")).tokenizer
    return Examples.read(find_domains([file]), tokenizer).sequences(TOKENS).rows(packed=packed)


@torch.no_grad()
def held_out_loss(loss: Callable[[Tensor], Tensor], rows: Rows) -> float:
    batches = [rows.batch([number]) for number in range(len(rows))]
    return float(sum(map(loss, batches)) / sum((batch[:, 2] >= 0).sum() for batch in batches))


def run_turnout(*arguments: object) -> dict:
    command = [sys.executable, "-m", "turnout", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def learning(options: argparse.Namespace) -> tuple[Table, str]:
    from tests.gguf import llama_cpp

    (folder := options.folder).mkdir(parents=True, exist_ok=True)
    write_chats(folder)
    held = rows_of(folder / "held.jsonl", packed=False)
    table = Table(["trained by", "base model", "evaluated in", "held-out loss before", "held-out loss after"])

    def add(trainer: str, base: str, evaluator: str, *losses: float) -> None:
        table.add([trainer, base, evaluator, *(f"{loss:.3f}" for loss in losses)])

    def in_peft(model: nn.Module) -> float:
        return held_out_loss(lambda batch: stock_loss(model.eval(), batch), held)

    def in_llama_cpp(adapter: Path | None) -> float:
        def loss(batch: Tensor) -> Tensor:
            logits = llama_cpp.logits(options.gguf, batch[0, 0], adapter=adapter)
            return nn.functional.cross_entropy(logits, batch[0, 2], reduction="sum")

        return held_out_loss(loss, held)

    bases = {"bfloat16": [GRANITE], "int8": [options.gguf], "exact": [options.gguf, "--activations", "exact"]}
    for name, base in bases.items():
        data = (folder / "train.jsonl", "--validation", folder / "held.jsonl", "--steps", options.steps)
        effect = run_turnout("finetune", *base, *data, "--out", folder / name, "--overwrite")["validation"]
        title = name if name == "bfloat16" else f"{options.gguf.stem} with {name} activations"
        add("`finetune`", title, "Turnout", effect["loss_before"], effect["loss_after"])
        if name == "bfloat16":
            before = in_peft(model := stock(torch.bfloat16))
            after = in_peft(PeftModel.from_pretrained(model, folder / name))
            add("`finetune`", title, "stock PEFT", before, after)
        elif name == "int8":
            (file := folder / "adapter.gguf").unlink(missing_ok=True)
            run_turnout("export", folder / name, "--out", file)
            add("`finetune`", title, "llama.cpp", in_llama_cpp(None), in_llama_cpp(file))

    before = in_peft(model := adapted(stock(getattr(torch, options.stock[0]))))
    rows, take_step = (
        ShuffledRows(rows_of(folder / "train.jsonl", packed=True), 0),
        stepper(model, stock_loss),
    )
    schedule = schedule_of(Recipe(steps=options.steps, batch_size=1, eval_every=1, save_every=1))
    for number in range(options.steps):
        take_step(rows.batch(number, 1), schedule.learning_rate_at(number + 1))
    add("stock PEFT", options.stock[0], "stock PEFT", before, in_peft(model))
    return table, ""


def main() -> None:
    jobs = {job.__name__: job for job in (step, decoding, learning)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=jobs)
    parser.add_argument("gguf", type=Path, help=f"a quantised file of {GRANITE}")
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/lora"), help="for learning")
    parser.add_argument(
        "--stock", nargs="+", default=["bfloat16"], help="its dtypes. On AVX2 float32 is faster."
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--write", action="store_true", help=f"put the table in {PAGE}")
    options = parser.parse_args()
    table, remark = jobs[options.job](options)
    print(footer := f"{remark}{machine.description()}.")
    if options.write:
        replace_section(options.job, f"{table}\n\n{footer}", PAGE)


if __name__ == "__main__":
    main()
