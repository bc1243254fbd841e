"""Whole-model prefill and decoding, beside llama.cpp on the same GGUF files and threads.

python -m benchmarks.generation run LLAMA_CPP_BIN Q4_K_M.gguf Q8_0.gguf bf16.gguf --out granite.json
python -m benchmarks.generation chart granite.json docs/generation.svg
python -m benchmarks.generation qwen LLAMA_CPP_BIN FOLDER    # random layers of Qwen3-30B-A3B's shape

Build llama.cpp with -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON: some packaged builds have no vector code.
Both sides get random tokens, keep a KV cache, compute the last token's logits and do not sample. They take
turns, and each figure is the median of the rounds. llama.cpp has its best --repack and -fa for each case.
"""

import argparse
import inspect
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from gguf import GGUFReader
from torch import Tensor, nn
from transformers import DynamicCache

import turnout
from benchmarks import generation_chart, machine
from benchmarks.large_model import write_bf16_gguf
from benchmarks.llama_cpp import LlamaCpp, best_setting
from benchmarks.tables import Table
from benchmarks.timing import seconds

COMPARISONS = ("prefill", "decoding", "long", "batch")
OBSERVERS = ("watch", "replay")
CHUNK, BATCH_PROMPT = 512, 8
TURNOUT, BANDWIDTH = "Turnout", "bandwidth"

Rates = Callable[[], Mapping[Any, float]]  # measures one or more contestants, once


def random_tokens(model: nn.Module, rows: int, length: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (rows, length))


def passes(model: nn.Module, inputs: Sequence[Tensor], cache: DynamicCache | None = None) -> Iterator[float]:
    """Run the model on each of the inputs, over one KV cache, and yield the seconds that it took."""
    cache = DynamicCache(config=model.config) if cache is None else cache
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for tokens in inputs:
        yield seconds(partial(model, tokens, use_cache=True, logits_to_keep=1, **{name: cache}))


def prefill(model: nn.Module, length: int) -> Rates:
    return lambda: {TURNOUT: length / sum(passes(model, [random_tokens(model, 1, length)]))}


def decoding(model: nn.Module, steps: int, *, rows: int = 1, depth: int = 0) -> Rates:
    """Fill a KV cache with `depth` tokens, and give a function that times decoding from there."""
    cache = DynamicCache(config=model.config)
    if depth:
        sum(passes(model, random_tokens(model, rows, depth).split(CHUNK, 1), cache))

    def measure() -> dict[str, float]:
        inputs = [random_tokens(model, rows, 1) for _ in range(steps)]
        rate = rows * steps / sum(passes(model, inputs, cache))
        cache.crop(-steps)
        return {TURNOUT: rate}

    return measure


def bandwidth() -> dict[str, float]:
    probes = machine.bandwidth_probes()
    return {
        BANDWIDTH: probes.best_rate(
            {name: min(seconds(way), seconds(way)) for name, way in probes.ways.items()}
        )
    }


def bytes_per_token(file: Path) -> float:
    """Count the bytes of weights that decoding one token reads."""
    reader = GGUFReader(file)
    family = reader.fields["general.architecture"].contents()
    used, experts = (reader.fields[f"{family}.expert_{key}"].contents() for key in ("used_count", "count"))
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in reader.tensors}
    if "output.weight" in sizes:  # otherwise the embeddings are the output head too
        del sizes["token_embd.weight"]
    return sum(size * (used / experts if "_exps." in name else 1) for name, size in sizes.items())


def in_turns(contestants: Sequence[Rates], rounds: int) -> dict[Any, list[float]]:
    samples = defaultdict(list)
    for number in range(rounds):
        for measure in contestants[:: -1 if number % 2 else 1]:
            for name, rate in measure().items():
                samples[name].append(rate)
    return samples


def compare(
    case: str,
    model: nn.Module,
    file: Path,
    llama: LlamaCpp,
    filled: Sequence[Rates],
    options: argparse.Namespace,
) -> dict[str, Any]:
    """Time one case on one file. `filled` are llama.cpp's contestants with a long KV cache."""

    def at_its_best(rate: Callable[..., float], **in_trials: bool) -> Rates:
        setting = best_setting(partial(rate, **in_trials))
        return lambda: {setting: rate(setting)}

    steps, rows = options.steps, options.sequences
    if case == "prefill":
        title, ours = f"prefill of {options.prompt:,} tokens", prefill(model, options.prompt)
        others = [at_its_best(partial(llama.prefill, file, tokens=options.prompt), warm_up=False)]
    elif case == "decoding":
        title, ours = "decoding", decoding(model, steps)
        others = [at_its_best(partial(llama.decoding, file, steps=steps)), bandwidth]
    elif case == "long":
        title = f"decoding after {options.depth:,} tokens"
        ours, others = decoding(model, steps // 2, depth=options.depth), filled
    else:
        title, ours = f"{rows} sequences at once", decoding(model, steps // 4, rows=rows, depth=BATCH_PROMPT)
        others = [
            at_its_best(partial(llama.batched, file, sequences=rows, prompt=BATCH_PROMPT, steps=steps // 4))
        ]
    ours()  # llama.cpp's programs warm up by themselves
    samples = in_turns([ours, *others], options.rounds)
    rates = {name: median(values) for name, values in samples.items()}
    setting = max((name for name in rates if name not in (TURNOUT, BANDWIDTH)), key=rates.__getitem__)
    result = {"file": file.stem, "case": case, "title": title, "turnout": rates[TURNOUT]}
    result |= {"llama.cpp": rates[setting], "setting": str(setting)}
    if BANDWIDTH in rates:
        result |= {"bytes_per_second": rates[BANDWIDTH], "bytes_per_token": bytes_per_token(file)}
    return result | {"samples": {str(name): values for name, values in samples.items()}}


def row_of(result: Mapping[str, Any]) -> list[str]:
    ours, theirs, shares = result["turnout"], result["llama.cpp"], ""
    if "bytes_per_second" in result:
        limit = result["bytes_per_second"] / result["bytes_per_token"]
        shares = f"{ours / limit:.0%} and {theirs / limit:.0%} of {result['bytes_per_second'] / 1e9:.1f} GB/s"
    rates = (f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}×")
    return [result["file"], result["title"], *rates, f"`{result['setting']}`", shares]


def comparisons(llama: LlamaCpp, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    with ExitStack() as stack:
        schedule = [file for file in options.files for _ in range(options.rounds)]
        after = partial(llama.decoding_after, options.depth, options.steps // 2, schedule)
        wanted = (True, False) if "long" in options.cases else ()
        processes = [stack.enter_context(after(flash_attention=flag)) for flag in wanted]
        for file in options.files:
            model, filled = turnout.load(file), [partial(measure, file) for measure in processes]
            for case in COMPARISONS:
                if case in options.cases:
                    yield compare(case, model, file, llama, filled, options)
            del model


@contextmanager
def watching(model: nn.Module) -> Iterator[None]:
    with turnout.watch(model) as seen:
        yield
    seen.record()
    seen.routes()


def added_time(
    twins: Sequence[nn.Module],
    observer: Callable[[nn.Module], AbstractContextManager],
    inputs: Sequence[Tensor],
) -> float:
    """Measure the share of time that `observer` adds, with all that it does before and after the passes.

    The plain and the observed twin take turns pass by pass, which resolves a percent under noise.
    """
    plain, start = 0.0, time.perf_counter()
    with observer(twins[1]):
        for own, _ in zip(passes(twins[0], inputs), passes(twins[1], inputs), strict=True):
            plain += own
    return (time.perf_counter() - start - plain) / plain - 1


def observers_costs(file: Path, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    twins = [turnout.load(file), turnout.load(file)]
    steps = [random_tokens(twins[0], 1, 1) for _ in range(4 * options.steps)]
    for case, inputs in {"prefill": [random_tokens(twins[0], 1, options.prompt)], "decoding": steps}.items():
        for twin in twins:  # which warms both up
            with turnout.watch(twin) as seen:
                sum(passes(twin, inputs[:1]))
        # Every pass of a replay takes the same routes, so those of the first serve all the steps.
        observers = {"watch": watching, "replay": partial(turnout.replay, routes=seen.routes())}
        for name in OBSERVERS:
            if name in options.cases:
                turns = [twins, twins[::-1]] * ((options.rounds + 1) // 2)
                samples = [added_time(pair, observers[name], inputs) for pair in turns]
                yield {
                    "file": file.stem,
                    "observer": name,
                    "case": case,
                    "cost": median(samples),
                    "samples": samples,
                }


@torch.no_grad()
def run(options: argparse.Namespace) -> None:
    if missing := [file for file in options.files if not file.is_file()]:
        raise SystemExit(f"{missing[0]} is not a file")
    if options.steps < 4 or options.rounds < 1:
        raise SystemExit("--steps must be at least 4, and --rounds at least 1")
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    options.files.sort(key=lambda file: file.stat().st_size)  # the first fills llama.cpp's long KV cache
    report = {"machine": machine.description(), "comparisons": [], "observers": []}

    def keep(kind: str, result: dict[str, Any]) -> None:
        report[kind].append(result)
        if options.out:
            options.out.write_text(json.dumps(report, indent=1), encoding="utf-8")

    if options.out:
        options.out.parent.mkdir(parents=True, exist_ok=True)
    if set(COMPARISONS) & set(options.cases):
        rates = ("Turnout, tokens/s", "llama.cpp, tokens/s", "speed-up")
        table = Table(["file", "case", *rates, "llama.cpp's setting", "their shares of the read bandwidth"])
        for result in comparisons(LlamaCpp(options.bin, options.threads), options):
            table.add(row_of(result))
            keep("comparisons", result)
        print()
    if set(OBSERVERS) & set(options.cases):
        table = Table(["file", "under", "case", "added time", "over the rounds"])
        for result in observers_costs(options.files[0], options):  # the fastest, where it shows most
            cost, span = (
                f"{result['cost']:+.1%}",
                f"{min(result['samples']):+.1%} to {max(result['samples']):+.1%}",
            )
            table.add([result["file"], f"`{result['observer']}`", result["case"], cost, span])
            keep("observers", result)
        print()
    print(f"{report['machine']}.")


def chart(options: argparse.Namespace) -> None:
    if not (results := json.loads(options.json.read_text(encoding="utf-8"))["comparisons"]):
        raise SystemExit(f"{options.json} holds no comparison with llama.cpp")
    options.svg.write_text(generation_chart.svg(results), encoding="utf-8")


def qwen(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as config:
        write_bf16_gguf(Path(config), options.layers, parent := options.folder / "bf16.gguf")
    for mix in ("Q8_0", "Q4_K_M"):
        LlamaCpp(options.bin, torch.get_num_threads()).quantize(parent, options.folder / f"{mix}.gguf", mix)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    def command(function: Callable[[argparse.Namespace], None], help: str) -> Callable[..., object]:
        own = commands.add_parser(function.__name__, help=help)
        own.set_defaults(function=function)
        return own.add_argument

    add = command(run, "measure")
    add("bin", type=Path, help="the folder with llama-bench and llama-batched-bench")
    add("files", type=Path, nargs="+", help="GGUF files of one model. watch and replay take the smallest.")
    add("--cases", nargs="+", choices=[*COMPARISONS, *OBSERVERS], default=[*COMPARISONS, *OBSERVERS])
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=torch.get_num_threads(), help="for both sides")
    add("--prompt", type=int, default=512, help="the tokens of prefill")
    add("--depth", type=int, default=4000, help="the cached tokens of long")
    add("--sequences", type=int, default=16, help=f"of batch, each after {BATCH_PROMPT} tokens")
    add(
        "--steps",
        type=int,
        default=32,
        help="of decoding: 1/2 for long, 1/4 for batch, 4× for watch and replay",
    )
    add("--out", type=Path, help="a JSON file for the results")
    add = command(chart, "draw the results of a run")
    add("json", type=Path)
    add("svg", type=Path)
    add = command(qwen, "write bf16, Q8_0 and Q4_K_M files of a random model: 12 GB for 4 layers")
    add("bin", type=Path, help="the folder with llama-quantize")
    add("folder", type=Path)
    add("--layers", type=int, default=4)
    options = parser.parse_args()
    options.function(options)


if __name__ == "__main__":
    main()
