"""Everything that only a GPU can show. It runs from a bare source tree, with torch and Triton alone."""

import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Annotated

ROOT = Path(__file__).parents[2]
if "turnout" not in sys.modules:
    sys.path.insert(0, str(ROOT / "src"))

# A folder with no `__init__.py` would lose to any installed package of that name.
sys.modules.setdefault("tests", ModuleType("tests")).__path__ = [str(ROOT / "tests")]

if not find_spec("jaxtyping"):  # the source uses it only to write shapes in signatures
    sys.modules["jaxtyping"] = ModuleType("jaxtyping")
    vars(sys.modules["jaxtyping"]).update(
        dict.fromkeys(("Bool", "Float", "Int32", "Int64", "Integer", "Shaped", "UInt8"), Annotated)
    )
