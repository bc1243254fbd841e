"""Runs the benchmark programs of a native llama.cpp build, one measurement at a time."""

import json
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Setting(NamedTuple):
    repack: bool = True
    flash_attention: bool = True

    def __str__(self) -> str:
        return f"--repack {self.repack:d} -fa {_on_or_off(self.flash_attention)}"


def best_setting(rate: Callable[[Setting], float]) -> Setting:
    """Find the fastest of the four settings in three trials: one flag changes GEMMs, the other attention."""
    rates = {setting: rate(setting) for setting in (Setting(), Setting(repack=False))}
    other = max(rates, key=rates.__getitem__)._replace(flash_attention=False)
    rates[other] = rate(other)
    return max(rates, key=rates.__getitem__)


@dataclass(frozen=True)
class LlamaCpp:
    """The programs in `bin`. Each measurement is in tokens/s, as llama.cpp itself reports it."""

    bin: Path
    threads: int

    def quantize(self, parent: Path, out: Path, mix: str) -> None:
        draft = out.with_suffix(".partial")
        self._run("llama-quantize", parent, draft, mix, self.threads)
        draft.replace(out)

    def prefill(self, file: Path, setting: Setting, tokens: int, *, warm_up: bool = True) -> float:
        return self._bench(file, setting, "-p", tokens, "-n", 0, *([] if warm_up else ["--no-warmup"]))

    def decoding(self, file: Path, setting: Setting, steps: int) -> float:
        return self._bench(file, setting, "-p", 0, "-n", steps)

    def batched(self, file: Path, setting: Setting, sequences: int, prompt: int, steps: int) -> float:
        sizes = ("-npl", sequences, "-npp", prompt, "-ntg", steps, "-c", sequences * (prompt + steps))
        threads = ("-t", self.threads, "-tb", self.threads)
        repack, attention = "--repack" if setting.repack else "--no-repack", setting.flash_attention
        flags = (*sizes, *threads, repack, "-fa", _on_or_off(attention), "--output-format", "jsonl")
        return _result(self._run("llama-batched-bench", "-m", file, "-ngl", 0, *flags))["speed_tg"]

    @contextmanager
    def decoding_after(
        self, depth: int, steps: int, files: Sequence[Path], *, flash_attention: bool
    ) -> Iterator[Callable[[Path], dict[Setting, float]]]:
        """Give a function that times the next of `files` after `depth` tokens, with and without repacking.

        Filling the KV cache takes minutes, and one llama-bench process does it only once for all the files
        of a model. So one process serves every call, and is stopped in between.
        """
        flags = ("-p", 0, "-n", steps, "-d", depth, "--repack", "1,0", "-fa", _on_or_off(flash_attention))
        command = self._command("llama-bench", *self._usual, "-m", ",".join(map(str, files)), *flags)
        with (
            tempfile.TemporaryFile("w+", errors="replace") as log,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
        ):

            def measure(file: Path) -> dict[Setting, float]:
                process.send_signal(signal.SIGCONT)
                lines = [process.stdout.readline() for _ in range(2)]
                process.send_signal(signal.SIGSTOP)  # it has a model to load before its clock starts again
                if not all(lines):
                    log.seek(0)
                    raise SystemExit(f"llama-bench failed:\n{log.read()[-2000:]}")
                results = list(map(json.loads, lines))
                if any(result["model_filename"] != str(file) for result in results):
                    raise RuntimeError(f"llama-bench measured {results[0]['model_filename']}, and not {file}")
                return {Setting(bool(r["repack"]), flash_attention): r["avg_ts"] for r in results}

            process.send_signal(signal.SIGSTOP)
            try:
                yield measure
            finally:
                process.kill()

    @property
    def _usual(self) -> tuple[object, ...]:
        return ("-t", self.threads, "-ngl", 0, "-r", 1, "-o", "jsonl")

    def _bench(self, file: Path, setting: Setting, *flags: object) -> float:
        output = self._run("llama-bench", *self._usual, "-m", file, *str(setting).split(), *flags)
        return _result(output)["avg_ts"]

    def _command(self, program: str, *arguments: object) -> list[str]:
        if not (self.bin / program).is_file():
            raise SystemExit(f"{self.bin} has no {program}: give the bin folder of a llama.cpp build")
        return list(map(str, (self.bin / program, *arguments)))

    def _run(self, program: str, *arguments: object) -> str:
        done = subprocess.run(self._command(program, *arguments), capture_output=True, errors="replace")
        if done.returncode:
            raise SystemExit(f"{program} failed:\n{done.stderr[-2000:]}")
        return done.stdout


def _result(output: str) -> dict[str, float]:
    (line,) = (line for line in output.splitlines() if line.startswith("{"))
    return json.loads(line)


def _on_or_off(flag: bool) -> str:
    return "on" if flag else "off"
