import io
import re
import runpy
import shlex
import tomllib
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from peft import PeftModel
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import turnout
from tests.cli.test_chat import TEMPLATE
from tests.hf.families import byte_tokenizer, saved_model, tiny_model
from tests.kernels.problems import Problem, assert_agree, exact, solve
from tests.routers import Stack
from tests.runs import PROSE
from tests.runs import turnout as command
from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.backends import BACKENDS
from turnout.routing.rules import ROUTERS
from turnout.train.config import RunConfig

ROOT = Path(__file__).parents[2]


def output_of(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name))
    return capsys.readouterr().out


def code_in(page, language):
    (code,) = re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    return code


def test_every_link_leads_to_a_file_and_a_heading():
    def prose(page):
        return re.sub("```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)

    def anchors(page):
        headings = re.findall("^#+ (.*)", prose(page), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)


def test_own_model_learns(capsys):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output_of("own_model.py", capsys))]
    assert losses[-1] < losses[0] / 10


def test_hidden_collapse(capsys):
    output = output_of("hidden_collapse.py", capsys)
    assert "S = 1.001" in output
    assert "[1000, 0, 0, 0, 0, 0, 0, 0]" in output


def test_the_readme_runs():
    names = {}
    exec(code_in("README.md", "python"), names)
    assert names["moe"].router.weight.grad.any()
    assert sum(names["layer"].counts) == names["layer"].tokens * names["layer"].top_k > 0


def test_the_hugging_face_page_runs(workspace, capsys):
    saved_model(workspace / "model")
    batch = byte_tokenizer()(["All aboard", "Go"], padding=True, padding_side="left", return_tensors="pt")
    names = {"name": "model", "batch": batch}
    exec(blocks_of("docs/transformers.md")[0], names)
    assert names["seen"].record().layers[0].tokens == 12 + 2 * 7
    rows = [{"input_ids": [4, 5, 6], "labels": [4, 5, 6]}]
    arguments = TrainingArguments("out", max_steps=1, logging_steps=1, save_strategy="no", use_cpu=True)
    names["trainer"] = trainer = Trainer(names["model"], arguments, train_dataset=rows)
    exec(blocks_of("docs/transformers.md")[1], names)
    trainer.train()
    assert trainer.state.log_history[0]["moe/weighted_loss"] > 0


def test_the_generation_page_runs(workspace, capsys):
    saved_model(workspace / "model")
    names = {"name": "model", "batch": byte_tokenizer()(["All aboard"], return_tensors="pt")}
    exec(code_in("docs/generation.md", "python"), names)
    assert "on   decoding step" in capsys.readouterr().out
    assert names["seen"].record().layers[0].tokens == 10 + 7


def test_the_fine_tuning_page_runs(workspace, capsys):
    saved_model(workspace / "model")
    exec(code_in("docs/fine-tuning.md", "python"), {"name": "model"})
    assert "on   LoRA on experts" in capsys.readouterr().out


def blocks_of(page):
    return re.findall("```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_routers_page_runs():
    for code in blocks_of("docs/routers.md"):
        exec(code, names := {"turnout": turnout, "torch": torch})
        with turnout.watch(names["moe"]) as seen:
            names["moe"](torch.randn(2, 3, 512))
        assert sum(seen.record().layers[0].counts) == 24


def test_the_model_page_runs():
    exec(code_in("docs/model.md", "python"), names := {})
    assert names["cache"].nbytes == 2 * 4096 * (64 + 16) * 4
    assert RunConfig.model_validate(tomllib.loads(code_in("docs/model.md", "toml"))).model.streams == 4


def test_the_experiments_page_runs(workspace):
    (workspace / "notes.txt").write_text(PROSE, encoding="utf-8")
    for code in blocks_of("docs/experiments.md"):
        exec(code, names := {})
    assert any(group["use_muon"] for group in names["optimizer"].param_groups)
    assert (workspace / "run/report.html").exists()


def test_the_planning_page_runs(capsys):
    exec(code_in("docs/planning.md", "python"), {})
    assert capsys.readouterr().out.split()[::3] == ["12879925248", "compute"]


def test_the_pages_on_compression_and_quantisation_run(workspace):
    saved_model(workspace / "model")
    small = ("--max-tokens", 128, "--eval-tokens", 32, "--context", 32)
    assert command("compress", "model", "prose.txt", "--bits", 4, "--out", "small", *small) == 0
    names = {"turnout": turnout}
    for code in blocks_of("docs/compression.md"):
        exec(code, names)
    tokens = torch.arange(4, 12)[None]
    torch.testing.assert_close(turnout.load("adapter")(tokens).logits, names["model"](tokens).logits)
    for code in blocks_of("docs/quantisation.md"):
        exec(code, names := names | {"name": "model"})
    assert all(names[name](tokens).logits.isfinite().all() for name in ("model", "faster"))


def test_the_replay_page_runs(workspace):
    names = {
        "turnout": turnout,
        "torch": torch,
        "model": tiny_model("mixtral"),
        "prompts": torch.arange(4, 14).view(2, 5),
    }
    exec(code_in("docs/replay.md", "python"), names)
    assert names["model"].model.layers[0].mlp.gate.weight.grad.any()


def test_the_conversion_in_the_manual_is_true():
    first, *claims = blocks_of("docs/balancing.md")[-1].splitlines()
    exec(first, names := {"turnout": turnout})
    for expression, comment in (claim.split("  # ") for claim in claims):
        assert comment.startswith(repr(eval(expression, names)))


def test_the_manual_lists_the_defaults():
    assert tomllib.loads(code_in("docs/training.md", "toml")) == RunConfig().model_dump(exclude_none=True)


def test_fine_tuning_saves_an_adapter_that_stock_peft_loads(workspace, capsys, monkeypatch):
    saved_model(workspace / "model", "granitemoe")
    monkeypatch.setattr("sys.argv", ["fine_tune.py", "model", "prose.txt", "adapter"])
    assert "moe/max_load" in output_of("fine_tune.py", capsys)
    tokens = torch.tensor([byte_tokenizer()(PROSE[:100])["input_ids"]])
    model = AutoModelForCausalLM.from_pretrained("model")
    before = model(tokens, labels=tokens).loss
    assert PeftModel.from_pretrained(model, "adapter")(tokens, labels=tokens).loss < before


def test_the_layer_page_runs():
    first, second = blocks_of("docs/layer.md")
    exec(first, names := {"turnout": turnout, "x": torch.randn(3, 512)})
    moe, y = names["moe"], names["y"]
    exec(second, names := names | vars(moe.router(names["x"])) | dict(moe.experts.named_parameters()))
    assert torch.equal(names["y"], y)


def test_the_pages_on_balancing_records_and_findings_run(workspace, capsys):
    model = Stack()
    model.register_forward_hook(lambda _, given, y: y.square().mean())
    names = {"turnout": turnout, "model": model, "batch": torch.randn(9, 8)}
    exec(
        blocks_of("docs/balancing.md")[0], names := names | {"optimizer": torch.optim.SGD(model.parameters())}
    )
    exec(code_in("docs/records.md", "python"), names := names | {"other": names["record"]})
    exec(code_in("docs/findings.md", "python"), names)
    assert (names["total"].layers[0].tokens, names["judgement"].enough_tokens) == (18, False)


def test_the_gpu_page_runs_on_shapes():
    exec(
        code_in("docs/gpu.md", "python").replace('"cuda"', '"meta"'),
        names := {"turnout": turnout, "torch": torch},
    )
    assert names["moe"].experts.w_in.dtype == torch.bfloat16


def run_the_parallel_page():
    """On the CPU, with half of its ranks."""
    ddp, fsdp, initialisation, formats = (
        code.replace('"cuda"', '"cpu"').replace("(2, 4)", "(2, 2)").replace("(8,)", "(4,)")
        for code in blocks_of("docs/parallel.md")
    )
    names = {
        "turnout": turnout,
        "torch": torch,
        "init_device_mesh": init_device_mesh,
        "fully_shard": fully_shard,
    }
    gradients = []
    for code in (ddp, "turnout.parallel.shard(model, mesh)\n" + fsdp + "replica = model"):
        torch.manual_seed(0)
        names["model"] = model = turnout.model.Decoder(turnout.model.DecoderConfig(depth=1), 16)
        exec(code, names)
        names["replica"](torch.arange(8)[None]).square().mean().backward()
        gradients.append(float(turnout.parallel.clip_grad_norm_(model.parameters(), 1e9)))
    torch.manual_seed(0)
    names["model"] = moe = turnout.MoE(8, 8, 8, 2)
    exec("turnout.parallel.shard(model, mesh)\n" + initialisation, names)
    drawn = moe.experts.w_in.full_tensor()
    assert (len(drawn.unique(dim=0)), round(float(drawn.std()), 2)) == (8, 0.02)
    exec(formats, names := names | {"x": torch.randn(4, 64)})
    assert (names["received"] - names["x"]).norm() < 0.04 * names["x"].norm()
    return gradients


@pytest.mark.slow
def test_the_parallel_page_runs(on_ranks):
    for with_ddp, with_fsdp in on_ranks(4, run_the_parallel_page):
        assert with_fsdp == pytest.approx(with_ddp, rel=1e-4)


def test_the_additions_in_contributing_work():
    with patch.dict(ROUTERS), patch.dict(ACTIVATIONS), patch.dict(BACKENDS):
        for code in blocks_of("CONTRIBUTING.md"):
            exec(code, {})
        problem = Problem(activation="reglu", empty_share=0.3, biases=(True, True))
        assert_agree(solve(problem, "gathering"), exact(problem), problem.dtype)
        moe = turnout.MoE(8, 4, 4, 2, router="cosine", activation="reglu", backend="gathering")
        with turnout.watch(moe) as seen:
            moe(torch.randn(5, 8))
    assert seen.record().layers[0].rule == "cosine"


# Tiny models stand in for the downloads, and runs are cut short.
STAND_INS = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": "sparse_model",
    "HuggingFaceTB/SmolLM2-135M": "dense_model",
    "audit adapter": "audit sparse_model",
    "900MB": "30%",
    "800MB": "70%",
    "openai/gpt-oss-20b": "sparse_model",
    "benchmarks/": f"{ROOT}/benchmarks/",
    "tinyshakespeare.txt": "notes.txt",
    " --minutes 2": "",
}
SHORTER = {
    "train": "--steps 1 --context 16 --batch-size 2",
    "distill": "--steps 1 --context 8",
    "audit": "--context 32 --max-tokens 256",
    "compare": "--context 32 --max-tokens 256",
    "compress": "--context 32 --max-tokens 256 --eval-tokens 64",
    "finetune": "--steps 1 --context 32 --eval-tokens 64",
    "generate": "--max-tokens 4",
    "chat": "--max-tokens 4",
}
WITH_COMMANDS = [
    page.relative_to(ROOT).as_posix()
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if re.search("^turnout [a-z]+ ", page.read_text("utf-8"), re.MULTILINE)
]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_COMMANDS)
def test_a_page_s_commands_run(workspace, page, monkeypatch):
    for name, family in (("sparse_model", "granitemoe"), ("before", "mixtral"), ("after", "mixtral")):
        saved_model(workspace / name, family, max_position_embeddings=512)
    (workspace / "sparse_model/chat_template.jinja").write_text(TEMPLATE)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi"))
    saved_model(workspace / "dense_model", "llama", max_position_embeddings=512)
    (workspace / "code").mkdir()
    monkeypatch.syspath_prepend(ROOT / "examples")
    for name in ("notes.txt", "other.txt", "code/main.py"):
        (workspace / name).write_text(PROSE, encoding="utf-8")
    (workspace / "chats.jsonl").write_text('{"text": "All aboard, please."}\n' * 30)
    (workspace / "router_log.csv").write_text("0.5,0.3,0.2\n0.1,0.2,0.7\n")
    before = {"docs/planning.md": "turnout audit sparse_model notes.txt --out audit\n"}.get(page, "")
    before += "turnout train notes.txt --out run\n" * (page in ("docs/model.md", "docs/parallel.md"))
    before += "turnout export sparse_model --out model.gguf\n" * (
        page in ("README.md", "docs/compression.md")
    )
    script = before + "".join(re.findall("```sh\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL))
    for name, stand_in in STAND_INS.items():
        script = script.replace(name, stand_in)
    lines = [shlex.split(line, comments=True) for line in script.replace(" && ", "\n").splitlines()]
    commands = [words[1:] for words in lines if words[:1] == ["turnout"]]
    assert commands
    for words in commands:
        assert command(*words, *SHORTER.get(words[0], "").split()) == 0, words
