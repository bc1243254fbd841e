"""`turnout.hf.balance` in transformers' own `Trainer`, with plain SGD: Adam would hide a constant factor."""

import copy
import json
import os
import pickle
from functools import partial

import pytest
import torch
import torch.multiprocessing as mp
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
    default_data_collator,
)
from transformers.masking_utils import sdpa_mask

import turnout.hf
from tests.hf.families import tiny_model
from tests.kernels.problems import relative_error
from tests.routers import textbook_score

ROUTER, COEFFICIENT = "model.layers.0.mlp.gate.weight", 0.5


def example(length, seed):
    tokens = torch.randint(4, 200, (12,), generator=torch.Generator().manual_seed(seed))
    real = torch.arange(12) < length
    return {"input_ids": tokens, "attention_mask": real.long(), "labels": tokens.where(real, -100)}


UNEVEN = [example(length, seed) for seed, length in enumerate([3, 12, 7, 10])]


def new_trainer(model, rows, folder, batch=1, accumulation=1, **settings):
    defaults = {"max_steps": 1, "learning_rate": 1.0, "max_grad_norm": 0, "save_strategy": "no"}
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulation,
        optim="sgd",
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        **defaults | settings,
    )
    return Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


def router_gradient(rows, folder, scope="micro_batch", own_loss=False, **settings):
    model = tiny_model("mixtral", output_router_logits=own_loss, router_aux_loss_coef=3.0)
    before = model.get_parameter(ROUTER).detach().clone()
    trainer = new_trainer(model, rows, folder, **settings)
    turnout.hf.balance(trainer, coefficient=COEFFICIENT, scope=scope)
    trainer.train()
    assert model.router_aux_loss_coef == model.config.router_aux_loss_coef == 3.0
    return before - model.get_parameter(ROUTER).detach()


def expected_gradient(rows, per_sequence=False, family="mixtral"):
    model = tiny_model(family, router_aux_loss_coef=0.0)
    batch = torch.utils.data.default_collate(rows)
    output, real = model(**batch, output_router_logits=True), batch["attention_mask"].bool()
    groups = (
        [real & (torch.arange(len(rows)) == n)[:, None] for n in range(len(rows))] if per_sequence else [real]
    )
    scores = [
        textbook_score(logits[group.flatten()], 2) * group.sum() / real.sum()
        for logits in output.router_logits
        for group in groups
    ]
    loss = output.loss + COEFFICIENT * sum(scores) / len(output.router_logits)
    return torch.autograd.grad(loss, model.get_parameter(ROUTER))[0]


@pytest.mark.parametrize(
    "settings",
    [{}, {"accumulation": 4}, {"accumulation": 3}, {"own_loss": True}, {"gradient_checkpointing": True}],
    ids=str,
)
def test_a_repeated_micro_batch_gives_one_gradient(tmp_path, settings):
    gradient = router_gradient(UNEVEN[2:3] * 4, tmp_path, **settings)
    assert relative_error(gradient, expected_gradient(UNEVEN[2:3])) < 1e-4


@pytest.mark.parametrize(("batch", "accumulation"), [(4, 1), (2, 2), (1, 4)])
def test_micro_batches_weigh_as_much_as_their_tokens(tmp_path, batch, accumulation):
    gradient = router_gradient(UNEVEN, tmp_path, "sequence", batch=batch, accumulation=accumulation)
    assert relative_error(gradient, expected_gradient(UNEVEN, per_sequence=True)) < 1e-4


def dense_attention(module, query, key, value, mask, **_):
    """It takes a `BlockMask`, for which flex attention has no backward on a CPU."""
    if isinstance(mask, BlockMask):
        mask = create_mask(mask.mask_mod, *mask.shape, device="cpu")
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    return output.transpose(1, 2), None


def collate_as(form, rows):
    """Pack the rows into one, and pad that to 24 tokens with the pad token 0."""
    pieces = [row["input_ids"][row["attention_mask"].bool()] for row in rows]
    padding = torch.zeros(24 - sum(map(len, pieces)), dtype=torch.int64)
    pieces = [padding, *pieces] if "left" in form else [*pieces, padding]
    tokens = torch.cat(pieces)[None]
    ids = torch.cat([torch.full_like(piece, number) for number, piece in enumerate(pieces)])
    positions = torch.cat([torch.arange(len(piece)) for piece in pieces])[None]
    allowed = ((ids[:, None] == ids) & (tokens != 0)).tril()[None, None]
    masks = {
        "boolean": lambda: allowed,
        "additive": lambda: ~allowed * torch.finfo().min,
        "left, padding attends to itself": lambda: allowed | torch.eye(24, dtype=torch.bool),
        "left, padding attends to all": lambda: allowed | (tokens == 0).T,
        "dict": lambda: {"sliding_attention": allowed, "full_attention": allowed},
        "BlockMask": lambda: create_block_mask(lambda b, h, q, k: allowed[0, 0, q, k], 1, 1, 24, 24, "cpu"),
    }
    batch = {"input_ids": tokens, "labels": tokens.masked_fill((tokens == 0) | (positions == 0), -100)}
    return batch | ({"position_ids": positions} if form == "positions" else {"attention_mask": masks[form]()})


@pytest.mark.parametrize(
    "form",
    [
        "boolean",
        "additive",
        "left, padding attends to itself",
        "left, padding attends to all",
        "dict",
        pytest.param("BlockMask", marks=pytest.mark.slow),
        "positions",
    ],
)
def test_packed_and_padded_batches_train_as_their_sequences_do(tmp_path, form):
    family = "qwen2_moe" if form == "dict" else "mixtral"
    model = tiny_model(family, use_cache=False, pad_token_id=0)
    if form == "BlockMask":
        AttentionInterface.register("dense", dense_attention)
        AttentionMaskInterface.register("dense", sdpa_mask)
        model.set_attn_implementation("dense")
    before = model.get_parameter(ROUTER).detach().clone()
    trainer = new_trainer(model, UNEVEN, tmp_path, batch=2, accumulation=2)
    trainer.data_collator = partial(collate_as, form)
    turnout.hf.balance(trainer, coefficient=COEFFICIENT, scope="sequence")
    trainer.train()
    expected = expected_gradient(UNEVEN, per_sequence=True, family=family)
    assert relative_error(before - model.get_parameter(ROUTER), expected) < 1e-4


def test_a_balanced_model_can_be_copied_in_the_middle_of_a_step(tmp_path):
    copies = []

    class Copying(Trainer):
        def compute_loss(self, model, *args, **kwargs):
            loss = super().compute_loss(model, *args, **kwargs)
            copies.append(copy.deepcopy(model))
            return loss

    model, rows = tiny_model("mixtral"), UNEVEN[2:3]
    trainer = Copying(model, new_trainer(model, rows, tmp_path).args, train_dataset=rows)
    turnout.hf.balance(trainer, coefficient=COEFFICIENT)
    trainer.train()
    for twin in (*copies, pickle.loads(pickle.dumps(model))):
        with turnout.watch(twin) as seen:
            twin(**torch.utils.data.default_collate(UNEVEN))
        assert seen.record().layers[0].tokens == 32
    step = copies[0].get_parameter(ROUTER) - model.get_parameter(ROUTER)
    assert relative_error(step, expected_gradient(rows)) < 1e-4


def on_rank(rank, ranks, folder):
    torch.set_num_threads(1)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    for scope, layout in (("global", {"batch": 4 // ranks}), ("sequence", {"accumulation": 4 // ranks})):
        gradient = router_gradient(UNEVEN, folder, scope, **layout)
        assert relative_error(gradient, expected_gradient(UNEVEN, scope == "sequence")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_give_the_gradient_of_one_process(tmp_path, ranks):
    mp.spawn(on_rank, (ranks, tmp_path), ranks)


def test_the_load_is_logged_and_the_loss_stays_the_tasks(tmp_path):
    model = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=3.0)
    batch = torch.utils.data.default_collate(UNEVEN)
    with turnout.watch(model) as seen:
        task_loss = model(**batch, output_router_logits=False).loss.item()
    trainer = new_trainer(model, UNEVEN, tmp_path, accumulation=4, save_strategy="steps", save_steps=1)
    turnout.hf.balance(trainer)
    trainer.train()
    logged, record = trainer.state.log_history[0], seen.record()
    assert (logged["loss"], logged["moe/score"]) == pytest.approx((task_loss, record.score), rel=1e-5)
    assert logged["moe/max_load"] == max(layer.max_load for layer in record.layers)
    assert json.loads((tmp_path / "checkpoint-1/config.json").read_text())["router_aux_loss_coef"] == 3.0
    with pytest.raises(ValueError, match="already balanced"):
        turnout.hf.balance(trainer)


def test_packed_rows_are_split_into_their_sequences(tmp_path):
    rows = [{"input_ids": row["input_ids"][row["attention_mask"].bool()].tolist()} for row in UNEVEN]
    losses = []
    for dataset, collator in ((UNEVEN, default_data_collator), (rows, DataCollatorWithFlattening())):
        trainer = new_trainer(tiny_model("mixtral", use_cache=False), dataset, tmp_path, batch=4)
        trainer.data_collator = collator
        turnout.hf.balance(trainer, scope="sequence")
        trainer.train()
        losses.append(trainer.state.log_history[0]["moe/weighted_loss"])
    assert losses[0] == pytest.approx(losses[1])


def test_a_subclass_with_a_reference_pass_and_evaluation(tmp_path):
    class WithReference(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            with torch.no_grad():
                model(inputs["input_ids"].flip(-1))
            return super().compute_loss(model, inputs, *args, **kwargs)

    model, rows = tiny_model("mixtral"), UNEVEN[2:3]
    before = model.get_parameter(ROUTER).detach().clone()
    arguments = new_trainer(model, rows, tmp_path, eval_strategy="steps", eval_on_start=True).args
    trainer = WithReference(model, arguments, train_dataset=rows, eval_dataset=rows)
    turnout.hf.balance(trainer, coefficient=COEFFICIENT)
    trainer.train()
    assert relative_error(before - model.get_parameter(ROUTER), expected_gradient(rows)) < 1e-4


def test_the_z_loss_and_drops_of_switch(tmp_path):
    def first_log(own_z_coefficient):
        settings = {
            "num_layers": 4,
            "num_decoder_layers": 4,
            "expert_capacity": 1,
            "output_router_logits": True,
        }
        model = tiny_model("switch_transformers", router_z_loss_coef=own_z_coefficient, **settings)
        with turnout.watch(model) as seen:
            model(**torch.utils.data.default_collate(UNEVEN))
        trainer = new_trainer(model, UNEVEN, tmp_path, batch=4)
        turnout.hf.balance(trainer, z_coefficient=0.1)
        trainer.train()
        return trainer.state.log_history[0], seen.record()

    (logged, record), (without_own, _) = first_log(5.0), first_log(0.0)
    assert logged == without_own
    dropped = sum(layer.dropped for layer in record.layers) / sum(layer.tokens for layer in record.layers)
    assert (logged["moe/z_loss"], logged["moe/dropped_share"]) == pytest.approx((record.z_loss, dropped))


def test_reentrant_checkpointing_is_an_error(tmp_path):
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        router_gradient(UNEVEN, tmp_path, **options)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
@pytest.mark.parametrize("freeze", [False, True])
def test_lora_on_the_experts_reloads_in_stock_peft(tmp_path, family, freeze):
    model, tokens = tiny_model(family), UNEVEN[1]["input_ids"][None]
    untuned = model(tokens).logits
    model.set_experts_implementation("turnout")
    targets = ["experts.gate_up_proj", "experts.down_proj", "router.weight"]
    tuned = get_peft_model(model, LoraConfig(target_modules=[], target_parameters=targets))
    trainer = new_trainer(tuned, UNEVEN, tmp_path, max_steps=3, gradient_checkpointing=True)
    turnout.hf.balance(trainer, freeze_routers=freeze)
    trainer.train()
    moved = {name for name, weight in tuned.named_parameters() if "lora_B" in name and weight.any()}
    assert (sum("experts" in name for name in moved), sum("router" in name for name in moved)) == (
        4,
        2 * (not freeze),
    )
    tuned.save_pretrained(tmp_path / "adapter")
    reloaded = PeftModel.from_pretrained(tiny_model(family), tmp_path / "adapter")(tokens).logits
    assert (
        relative_error(reloaded, tuned.eval()(tokens).logits)
        < 1e-5
        < 1e-3
        < relative_error(reloaded, untuned)
    )


@pytest.mark.parametrize(("options", "moves"), [({}, True), ({"freeze_routers": True}, False)])
def test_selection_biases_move_once_in_a_step(tmp_path, options, moves):
    model = tiny_model("deepseek_v3")
    bias = model.model.layers[0].mlp.gate.e_score_correction_bias
    before = bias.clone()
    trainer = new_trainer(model, UNEVEN, tmp_path, accumulation=4, eval_strategy="steps", eval_on_start=True)
    turnout.hf.balance(trainer, coefficient=0, **options)
    trainer.train()
    trainer.evaluate()
    assert (bias - before).abs().max() == pytest.approx(0.001 * moves, abs=1e-7)


def test_an_adapter_leaves_the_biases_that_it_would_not_save(tmp_path):
    model = get_peft_model(tiny_model("deepseek_v3"), LoraConfig(target_modules=["o_proj"]))
    bias = model.base_model.model.model.layers[0].mlp.gate.e_score_correction_bias
    before, trainer = bias.clone(), new_trainer(model, UNEVEN, tmp_path)
    with pytest.raises(ValueError, match="does not save selection biases"):
        turnout.hf.balance(trainer, bias_update="sign")
    turnout.hf.balance(trainer)
    trainer.train()
    assert torch.equal(bias, before)
