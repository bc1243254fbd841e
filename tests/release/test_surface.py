"""The public names and flags. Run as a module, it writes the list that pins them."""

import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import typer

from turnout.cli.app import app
from turnout.hf.fast_paths import Account
from turnout.observe.watching import Seen
from turnout.saved.tokenizers import ListTokenizer

PINNED = Path(__file__).with_name("surface.txt")
REFERENCE = (Path(__file__).parents[2] / "docs/reference.md").read_text(encoding="utf-8")
MODULES = [
    "turnout",
    *(f"turnout.{one}" for one in ("formats", "hf", "model", "parallel", "plan", "routers")),
]
# These have the members.
RESULTS = {
    "turnout.watch": Seen,
    "turnout.load_tokenizer": ListTokenizer,
    "turnout.hf.speed_up": Account({}, {}),
}
COMMANDS = typer.main.get_command(app).commands
MEMBERS = {
    name: re.findall(r"`(\w+)`", members)
    for names, members in re.findall(
        r"^\| (`turnout\..*?) \|(.*?)\|", REFERENCE.split("## Commands")[0], re.MULTILINE
    )
    for name in re.findall(r"`(.+?)`", names)
}


def described(name, thing):
    if not callable(thing):
        return name
    signature = inspect.signature(thing)
    plain = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
    text = str(signature.replace(parameters=plain, return_annotation=signature.empty))
    return name + re.sub(r"version='.*?'", "version=...", text)


def surface():
    for name, members in sorted(MEMBERS.items()):
        yield described(name, thing := resolve_name(name))
        for member in members:
            yield described(f"{name}.{member}", getattr(RESULTS.get(name, thing), member))
    for name, command in sorted(COMMANDS.items()):
        for flag in command.params:
            hint = inspect.signature(command.callback).parameters[flag.name].annotation
            choices = "".join(re.findall(r"Literal(\[.*?\])", str(hint)))
            default = "required" if flag.required else f"= {flag.default!r}"
            yield " ".join(
                filter(None, ["turnout", name, *flag.opts, *flag.secondary_opts, choices, default])
            )


def test_the_reference_lists_all_that_is_exported():
    exported = {f"{module}.{name}" for module in MODULES for name in import_module(module).__all__}
    assert set(MEMBERS) == exported - set(MODULES)
    assert set(re.findall(r"`turnout (\w+)`", REFERENCE)) == set(COMMANDS)


def test_nothing_has_changed_unnoticed():
    assert list(surface()) == PINNED.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()), encoding="utf-8")
