"""Tiny training runs, through the command line."""

import json

from safetensors.torch import load_file

from turnout.cli import main

TINY = """
[model]
depth = 2
d_model = 32
d_head = 16
d_hidden = 24
num_experts = 4
context = 16

[training]
device = "cpu"
steps = 12
batch_size = 4
warmup_steps = 2
eval_every = 5
save_every = 4
"""
PROSE = "".join(f"Train {n} leaves platform {n % 7}, café closed.\n" for n in range(150))


def turnout(*arguments):
    return main([str(argument) for argument in arguments])


def train(out, *arguments):
    """Needs the `workspace` fixture."""
    return turnout("train", "prose.txt", "--config", "tiny.toml", "--out", out, *arguments)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def untimed(rows):
    return [row | {"seconds": None, "tokens_per_second": None, "mfu": None} for row in rows]


def tensors(folder):
    return load_file(folder / "checkpoint.safetensors")


def json_of(capsys, *arguments):
    capsys.readouterr()
    assert turnout(*arguments, "--json") == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def output_of(capsys, *arguments):
    """On one line, wherever the terminal wrapped it."""
    capsys.readouterr()
    assert turnout(*arguments) == 0, capsys.readouterr().err
    return " ".join(capsys.readouterr().out.split())


def error_of(capsys, *arguments):
    capsys.readouterr()
    assert turnout(*arguments) == 1
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1), error
    assert "traceback" not in error
    return error
