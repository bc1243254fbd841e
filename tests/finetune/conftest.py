import pytest

from tests.finetune.chats import chats, save_base, write_rows


@pytest.fixture
def base(workspace):
    """A model in the folder "base", beside chats.jsonl and held.jsonl."""
    write_rows("chats.jsonl", chats(range(40)))
    write_rows("held.jsonl", chats(range(40, 46)))
    return save_base("base")
