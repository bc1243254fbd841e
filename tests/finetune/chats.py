"""Small chats, a model for them, and their loss by stock transformers, one chat at a time."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F

from tests.hf.families import byte_tokenizer, tiny_model

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
QUICK = ("--validation", "held.jsonl", "--general", "prose.txt", "--context", 64, "--eval-tokens", 512)


def chats(numbers):
    def turns(n):
        return [
            {"role": "user", "content": f"{n}+1" + "?" * (n % 5)},
            {"role": "assistant", "content": f"={n + 1}"},
        ]

    return [{"messages": turns(n) + (turns(2 * n) if n % 3 == 0 else [])} for n in numbers]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def chat_tokenizer(template=TEMPLATE):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<s>"]})
    tokenizer.chat_template = template
    return tokenizer


def save_base(folder, family="qwen2_moe", **settings):
    (model := tiny_model(family, **settings)).save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return model


@torch.no_grad()
def answer_loss(model, rows, tokenizer=None):
    """It spells the template out again, so that it shares no code with Turnout's search for the answers."""
    encode, losses = (tokenizer or chat_tokenizer()).encode, []
    for row in rows:
        tokens, targets = [], []
        for turn in row["messages"]:
            parts = [encode(text) for text in (f"<s>{turn['role'][0]}:", turn["content"] + "</s>", "\n")]
            for number, part in enumerate(parts):
                tokens += part
                targets += part if number == 1 and turn["role"] == "assistant" else [-100] * len(part)
        logits, wanted = model(torch.tensor([tokens])).logits[0, :-1], torch.tensor(targets[1:])
        losses.append(F.cross_entropy(logits.float(), wanted, reduction="none")[wanted >= 0])
    return float(torch.cat(losses).mean())
