import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.runs import PROSE, TINY

os.environ["HF_HUB_OFFLINE"] = "1"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def fresh_compiler():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The working folder, with a text and the config of a tiny run."""
    (tmp_path / "prose.txt").write_text(PROSE, encoding="utf-8")
    (tmp_path / "tiny.toml").write_text(TINY)
    monkeypatch.chdir(tmp_path)
    return tmp_path
