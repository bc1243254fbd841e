"""Telling Turnout's own hooks, which the kernel can serve, from all others, which it must never skip."""

from collections.abc import Iterable
from typing import Any

from turnout.hf.blocks import Block
from turnout.hf.internals import is_output_recorder
from turnout.hf.replay import is_replay_hook, without_replay


def watchers(hooks: Iterable[dict[int, Any]]) -> list[Block] | None:
    """List the blocks through which `watch` or `replay` is listening, or return None if anything else is."""
    blocks: dict[Block, None] = {}
    for hook in (hook for held in hooks for hook in held.values()):
        if isinstance(owner := getattr(hook, "__self__", None), Block):
            blocks[owner] = None
        elif not (is_output_recorder(hook) or is_replay_hook(hook)):
            return None
    return list(blocks)


def is_overridden(attributes: dict[str, Any]) -> bool:
    """Whether the module with these `vars` has a `forward` of its own, apart from those that Turnout sets."""
    if (forward := attributes.get("forward")) is None:
        return False
    method = without_replay(forward)
    if (owner := getattr(method, "__self__", None)) is None or vars(owner) is not attributes:
        return True
    return method.__func__ is not type(owner).forward
