"""`turnout upcycle`, and `turnout train --init-from`."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.hf.families import byte_tokenizer, call, saved_model, tiny_model
from tests.kernels.problems import relative_error
from tests.runs import error_of, json_of, metrics, tensors, train, untimed
from turnout import load, watch

TOKENS = torch.randint(4, 250, (2, 12), generator=torch.Generator().manual_seed(0))


def saved_dense(family, **settings):
    model = tiny_model(family, **settings)
    for name, tensor in model.named_parameters():
        if ".mlp." in name or name.endswith("bias"):
            tensor.data.normal_(0, 0.3)
    model.save_pretrained("dense")
    byte_tokenizer().save_pretrained("dense")
    return model


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", []),
        ("llama", ["--split", 3, "--experts", 12, "--top-k", 3]),
        *((family, ["--split", 2]) for family in ("mistral", "granite", "olmo2", "qwen2", "qwen3")),
    ],
)
def test_stock_transformers_gives_the_dense_model_s_logits(family, flags, workspace, capsys):
    dense = saved_dense(family, tie_word_embeddings=family == "llama")
    result = json_of(capsys, "upcycle", "dense", "--out", "sparse", *flags)
    sparse, info = AutoModelForCausalLM.from_pretrained("sparse", output_loading_info=True)
    assert not any(info.values())
    with watch(sparse) as seen:
        assert relative_error(call(sparse, TOKENS), call(dense, TOKENS)) < 1e-5
    for layer in seen.record().layers:
        assert (
            (layer.num_experts, layer.top_k)
            == (result["num_experts"], result["top_k"])
            == ((8, 2) if not flags else (12, 3) if 3 in flags else (16, 4))
        )
        assert layer.unused < layer.num_experts / 2


@pytest.mark.parametrize("activation", ["swiglu", "relu2", "polynorm"])
def test_a_dense_run_is_upcycled_and_trained_on(activation, workspace, capsys):
    config = workspace / "tiny.toml"
    config.write_text(config.read_text().replace("[model]", f'[model]\nactivation = "{activation}"'))
    train("dense", "--preset", "dense")
    json_of(capsys, "upcycle", "dense", "--out", "sparse", "--split", 1 if activation == "polynorm" else 2)
    assert relative_error(load("sparse")(TOKENS), load("dense")(TOKENS)) < 1e-5
    run = json_of(capsys, "train", "prose.txt", "--init-from", "sparse", "--out", "run", "--steps", 6)
    assert run["val_loss"] < metrics(workspace / "dense")[-1]["val_loss"]
    w_in = load("run").blocks[0].ffn.experts.w_in
    assert not torch.equal(w_in[0], w_in[2])


@pytest.mark.filterwarnings("error:`gradient_checkpointing:FutureWarning")
def test_a_transformers_model_trains_in_balance_resumes_and_exports(workspace, capsys):
    saved_dense("llama", tie_word_embeddings=True)
    json_of(capsys, "upcycle", "dense", "--out", "sparse")
    (workspace / "flat.toml").write_text(
        "[training]\ndecay_share = 0.0\nwarmup_steps = 0\nlearning_rate = 3e-3\n[balance]\ncoefficient = 1.0"
    )
    flags = (
        "prose.txt",
        "--init-from",
        "sparse",
        "--context",
        32,
        "--config",
        "flat.toml",
        "--device",
        "cpu",
    )
    whole = json_of(capsys, "train", *flags, "--out", "whole", "--steps", 12)
    json_of(capsys, "train", *flags, "--out", "parts", "--steps", 5, "--activation-checkpointing")
    json_of(capsys, "train", "--out", "parts", "--steps", 12, "--resume")
    rows = metrics(workspace / "whole")
    assert untimed(rows)[5:] == untimed(metrics(workspace / "parts"))[5:]
    assert all(map(torch.equal, *(tensors(workspace / name).values() for name in ("whole", "parts"))))
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert sum(rows[-1]["scores"]) < sum(rows[0]["scores"])
    assert whole["record"]["layers"][0]["name"] == "model.layers.0.mlp"

    json_of(capsys, "export", "whole", "--out", "stock")
    assert (
        relative_error(
            call(AutoModelForCausalLM.from_pretrained("stock"), TOKENS), call(load("whole"), TOKENS)
        )
        < 1e-5
    )
    assert json_of(capsys, "audit", "whole", "prose.txt", "--max-tokens", 64)["step"] == 12
    assert json_of(
        capsys, "train", "prose.txt", "--config", "tiny.toml", "--out", "whole", "--overwrite", "--steps", 1
    )
    assert not (workspace / "whole/transformers").exists()


def test_a_split_model_is_saved_wide_with_all_its_chat_templates(workspace, capsys):
    saved_dense("llama").bfloat16().save_pretrained("dense")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": "a", "tool_use": "b"}
    tokenizer.save_pretrained("dense")
    assert json_of(capsys, "upcycle", "dense", "--out", "sparse", "--split", 3)["relative_error"] < 1e-5
    assert AutoTokenizer.from_pretrained("sparse").chat_template == tokenizer.chat_template
    assert "transformers cannot run" in error_of(capsys, "upcycle", "dense", "--out", "odd", "--split", 8)


def test_a_first_token_opens_every_window_in_training_as_in_eval(workspace, capsys):
    saved_model("sparse")
    tokenizer = byte_tokenizer()
    tokenizer.bos_token, tokenizer.add_bos_token = "<s>", True
    tokenizer.save_pretrained("sparse")
    firsts = []

    def note(module, args):
        if isinstance(module, torch.nn.Embedding):
            firsts.extend(args[0][:, 0].tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        json_of(
            capsys,
            "train",
            "prose.txt",
            "--init-from",
            "sparse",
            "--out",
            "run",
            "--steps",
            1,
            "--context",
            32,
        )
        json_of(capsys, "eval", "run", "prose.txt", "--max-tokens", 64)
        json_of(
            capsys,
            "distill",
            "sparse",
            "prose.txt",
            "--teacher",
            "run",
            "--steps",
            1,
            "--off-policy",
            "--out",
            "taught",
        )
    assert set(firsts) == {1}


def test_bad_input_gets_one_line(workspace, capsys):
    saved_model("sparse")
    saved_model("gpt2", "gpt2", n_embd=32, n_layer=1, n_head=2)
    saved_model("biased", "llama", mlp_bias=True)
    saved_dense("llama")
    for arguments, message in [
        (["upcycle", "sparse"], "has MoE layers already"),
        (["upcycle", "gpt2"], "no MoE family to upcycle gpt2 into"),
        (["upcycle", "biased"], "no place for model.layers.0.mlp.down_proj.bias"),
        (["upcycle", "dense", "--split", 5], "does not divide the FFN's 24"),
        (["upcycle", "dense", "--split", 2, "--top-k", 3], "--top-k (3) must be a multiple of --split (2)"),
        (["upcycle", "dense", "--experts", 2, "--top-k", 3], "only 2 experts"),
        (["upcycle", "dense", "--experts", 10**9], "needs at least"),
        (["train", "--init-from", "sparse", "--depth", 3], "takes depth from sparse"),
        (["train", "--init-from", "sparse", "--tokenizer", "bytes"], "takes tokenizer from sparse"),
        (["train", "--init-from", "sparse", "--preset", "mixtral"], "pass one of them"),
        (["train", "--init-from", "sparse", "--context", 999], "takes at most 128"),
    ]:
        assert message in error_of(capsys, *arguments, "--out", "new")
        assert not (workspace / "new").exists()
