"""Users' own classes, which a run names as "module:Class". Only `import_plugin` runs their code."""

import sys
from importlib import import_module
from pathlib import Path

from torch import nn


def is_plugin(name: str | None) -> bool:
    return name is not None and ":" in name


def import_plugin(name: str, *, has_consent: bool, source: str) -> None:
    """Import the module of this class. It may be installed, or lie in the working folder."""
    if not has_consent:
        raise ValueError(
            f"{source} needs the class {name}, and importing it runs its code: if you trust it, pass "
            "--trust-remote-code (in Python, trust_remote_code=True)"
        )
    module, search_path = name.partition(":")[0], list(sys.path)
    sys.path.append(str(Path.cwd()))  # last, so that a file there hides no installed package
    try:
        import_module(module)
    except (ImportError, TypeError, ValueError) as error:
        advice = "It must be installed, or lie in the working folder"
        raise ValueError(f"cannot import {module!r} for {name}: {error}. {advice}") from error
    finally:
        sys.path[:] = search_path


def plugin_class(name: str) -> type[nn.Module]:
    """Look a class up in a module that has been imported."""
    module, _, attribute = name.partition(":")
    if module not in sys.modules:
        raise ValueError(f"{name} has not been imported: import {module} first")
    found = vars(sys.modules[module]).get(attribute)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ValueError(f"{module} has no subclass of torch.nn.Module that is called {attribute!r}")
    return found
