"""`turnout.hf.balance` in TRL's trainers.

One step of plain SGD must be that of the same trainer with no load-balancing loss at all, plus the textbook
loss's gradient on each sequence alone.
"""

from importlib import import_module

import pytest
import torch
from peft import LoraConfig
from transformers import MixtralForSequenceClassification

import turnout.hf
from tests.hf.families import byte_tokenizer, tiny_model
from tests.kernels.problems import relative_error
from tests.routers import textbook_score

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(trl.experimental|label_smoothing)")]

COEFFICIENT, OWN_COEFFICIENT = 0.5, 3.0
PROMPTS = ["a", "the next train", "to", "platform"]
CHOSEN, REJECTED = ["b", " leaves at noon", " Leeds", " 9"], [" is late", "?", " nowhere at all", "s"]
COLUMNS = {
    "SFT": {"prompt": PROMPTS, "completion": CHOSEN},
    "DPO": {"prompt": PROMPTS, "chosen": CHOSEN, "rejected": REJECTED},
    "KTO": {"prompt": PROMPTS, "completion": CHOSEN, "label": [True, False] * 2},
    "GRPO": {"prompt": PROMPTS[:2]},
}
COLUMNS |= {"Reward": COLUMNS["DPO"], "ORPO": COLUMNS["DPO"], "RLOO": COLUMNS["GRPO"]}
COLUMNS["Distillation"] = {"prompt": PROMPTS}
GENERATING = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "max_completion_length": 5}
CASES = {
    "SFT": {},
    "SFT, its own argument": {"router_aux_loss_coef": 2.0},
    "SFT, a second pass for the metrics": {"label_smoothing_factor": 0.1, "loss_type": "nll"},
    "SFT, padding-free": {"padding_free": True, "max_length": None, "pad_to_multiple_of": 16},
    "SFT, packed": {"packing": True, "max_length": 32, "pad_to_multiple_of": 16},
    "DPO": {},
    "DPO, the reference is the model without its adapter": {},
    "KTO": {},
    "Reward": {},
    "ORPO": {},
    "GRPO": {"num_generations": 2, **GENERATING},
    "RLOO": {"num_generations": 2, "beta": 0.0, **GENERATING},
    "Distillation": GENERATING,
}


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")


def new_model(name, own_coefficient):
    model = tiny_model("mixtral", router_aux_loss_coef=own_coefficient, output_router_logits=name == "ORPO")
    if name == "Reward":
        model.config.num_labels, model.config.pad_token_id = 1, 0
        head = MixtralForSequenceClassification(model.config)
        head.model = model.model
        return head
    return model


def routers_of(model):
    return [weight for name, weight in model.named_parameters() if name.endswith("gate.weight")]


def new_trainer(case, folder, own_coefficient):
    from datasets import Dataset

    name = case.partition(",")[0]
    trl = import_module("trl.experimental.orpo" if name == "ORPO" else "trl")
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2} | CASES[case]
    if not own_coefficient:
        settings.pop("router_aux_loss_coef", None)
    sgd = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": []}
    arguments = getattr(trl, f"{name}Config")(folder, use_cpu=True, bf16=False, **sgd, **quiet, **settings)
    more = {}
    if "adapter" in case:
        more["peft_config"] = LoraConfig(target_modules=["o_proj"])
    elif name in ("DPO", "KTO", "Distillation"):
        more["teacher_model" if name == "Distillation" else "ref_model"] = new_model(name, 0.0)
    elif name in ("GRPO", "RLOO"):
        more["reward_funcs"] = lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids]
    trainer = getattr(trl, f"{name}Trainer")(
        model=new_model(name, own_coefficient),
        args=arguments,
        train_dataset=Dataset.from_dict(COLUMNS[name]),
        processing_class=byte_tokenizer(),
        **more,
    )
    for weight in routers_of(trainer.model):
        weight.requires_grad_()
    return trainer


def router_step(trainer):
    before = torch.cat(routers_of(trainer.model)).detach()
    trainer.train()
    return before - torch.cat(routers_of(trainer.model)).detach()


def trained_sequences(trainer):
    """A list that fills with the sequences that the model sees with gradients, each without its padding."""
    sequences = []

    def note(module, args, kwargs):
        if torch.is_grad_enabled():
            tokens, mask = args[0] if args else kwargs["input_ids"], kwargs.get("attention_mask")
            if mask is None:  # packed: each sequence ends with the token 3, and the pad token is 0
                tokens = tokens[tokens != 0]
                sequences.extend(tokens.tensor_split((tokens == 3).nonzero().flatten()[:-1] + 1))
            else:
                sequences.extend(row[real] for row, real in zip(tokens, mask.bool(), strict=True))

    backbone = next(module for module in trainer.model.modules() if type(module).__name__ == "MixtralModel")
    backbone.register_forward_pre_hook(note, with_kwargs=True)
    return sequences


def textbook_gradient(sequences):
    model, loss = tiny_model("mixtral"), 0
    for tokens in sequences:
        layers = model(tokens[None], output_router_logits=True).router_logits
        loss += len(tokens) * sum(textbook_score(logits, 2) for logits in layers) / len(layers)
    return torch.cat(torch.autograd.grad(COEFFICIENT * loss / sum(map(len, sequences)), routers_of(model)))


@pytest.mark.parametrize("case", CASES)
def test_the_only_load_balancing_loss_is_turnouts_on_the_trained_tokens(tmp_path, case):
    plain = new_trainer(case, tmp_path, 0.0)
    sequences = trained_sequences(plain)
    task_step = router_step(plain)
    trainer = new_trainer(case, tmp_path, OWN_COEFFICIENT)
    coefficient = getattr(trainer, "router_aux_loss_coef", None)
    turnout.hf.balance(trainer, coefficient=COEFFICIENT, scope="sequence")
    assert relative_error(router_step(trainer) - task_step, textbook_gradient(sequences)) < 1e-3
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(
        plain.state.log_history[-1]["train_loss"], abs=1e-5
    )
    assert getattr(trainer, "router_aux_loss_coef", None) == coefficient
    assert trainer.model.config.router_aux_loss_coef == OWN_COEFFICIENT


@pytest.mark.parametrize("case", ["SFT", "ORPO"])
def test_the_evaluation_loss_is_the_tasks(tmp_path, case):
    plain, trainer = (new_trainer(case, tmp_path, coefficient) for coefficient in (0.0, OWN_COEFFICIENT))
    turnout.hf.balance(trainer)
    expected, actual = (one.evaluate(one.train_dataset)["eval_loss"] for one in (plain, trainer))
    assert actual == pytest.approx(expected)
