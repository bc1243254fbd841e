"""Capturing a function in a CUDA graph."""

from collections.abc import Callable
from typing import TypeVar

import torch

Results = TypeVar("Results")


def captured(function: Callable[[], Results]) -> tuple[Callable[[], None], Results]:
    """The graph's replay, and the tensors that it fills."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()  # compiling and tuning cannot be captured
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return graph.replay, results
