"""LoRA on the experts and routers of a Hugging Face MoE, kept in balance.

python examples/fine_tune.py ibm-granite/granite-3.1-1b-a400m-instruct notes.txt adapter
"""

import sys
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import turnout.hf

name, text, out = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name)
targets = ["experts.gate_up_proj", "experts.down_proj", "router.weight"]  # some families call it gate.weight
model = get_peft_model(model, LoraConfig(r=4, target_modules=[], target_parameters=targets))
turnout.hf.speed_up(model)

tokens = AutoTokenizer.from_pretrained(name)(Path(text).read_text(encoding="utf-8"))["input_ids"]
rows = [tokens[start : start + 128] for start in range(0, len(tokens) - 127, 128)]
arguments = TrainingArguments(
    out, max_steps=20, per_device_train_batch_size=4, learning_rate=5e-4, logging_steps=1, save_strategy="no"
)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])

turnout.hf.balance(trainer, coefficient=0.01)  # the logs gain moe/score, moe/max_load and moe/unused

trainer.train()
model.save_pretrained(out)
