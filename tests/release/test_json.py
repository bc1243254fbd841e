"""`--json` prints the keys that the reference lists."""

import io
import json
import re
from pathlib import Path

from tests.cli.test_chat import save_chat_model
from tests.release.test_surface import COMMANDS, REFERENCE
from tests.runs import json_of

TRAIN = "train prose.txt --config tiny.toml --steps 1"
# With the file whose keys it prints as well.
CALLS = {
    f"{TRAIN} --out run": None,
    "report run": None,
    "eval run prose.txt --max-tokens 32": None,
    "generate run a --max-tokens 1": None,
    "chat assistant --max-tokens 1": None,
    "finetune assistant prose.txt --steps 1 --context 32 --eval-tokens 32 --out tuned": "tuned/finetune.json",
    "export run --out exported": None,
    "info": None,
    "audit run prose.txt --max-tokens 32 --out audit": "audit/record.json",
    "score log.csv --top-k 1 --out scored": "scored/record.json",
    "compare audit audit": None,
    "compare run dense": None,
    "compress run prose.txt --bits 8 --max-tokens 32 --eval-tokens 16 --out small": "small/compression.json",
    "upcycle dense --out sparse": None,
    "distill run prose.txt --teacher run --steps 1 --batch-size 1 --eval-tokens 16 --out student": None,
    "plan --experts 2 --top-k 1 --out plan": "plan/plan.json",
}


def test_every_command(workspace, capsys, monkeypatch):
    save_chat_model("assistant")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi"))
    (workspace / "log.csv").write_text("0.8,0.2\n")
    json_of(capsys, *TRAIN.split(), "--preset", "dense", "--out", "dense")
    listed = {name: set() for name in COMMANDS}
    section = REFERENCE.split("### Their JSON")[1].split("\n## ")[0]
    for names, keys in re.findall(r"^\| (`.*?) \|(.*?)\|", section, re.MULTILINE):
        for name in re.findall(r"`(\w+)`", names):
            listed[name] |= set(re.findall(r"`(\w+)`", keys))
    printed = {name: set() for name in COMMANDS}
    for call, file in CALLS.items():
        keys = json_of(capsys, *call.split()).keys()
        saved = json.loads(Path(file).read_text(encoding="utf-8")).keys() if file else set()
        assert keys >= saved
        printed[call.split()[0]] |= keys - saved
    assert printed == listed
