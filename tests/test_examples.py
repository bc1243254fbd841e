import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def output_of(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name))
    return capsys.readouterr().out


def test_own_model_learns(capsys):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output_of("own_model.py", capsys))]
    assert losses[-1] < losses[0] / 10


def test_hidden_collapse(capsys):
    output = output_of("hidden_collapse.py", capsys)
    assert "S = 1.001" in output
    assert "[1000, 0, 0, 0, 0, 0, 0, 0]" in output


def test_the_readme_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(code, names)
    assert names["moe"].router.weight.grad.any()
    assert sum(names["layer"].counts) == names["layer"].tokens * names["layer"].top_k > 0
