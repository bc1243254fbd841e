"""Softmax top-k routing, as in Mixtral."""

from turnout.routing.router import Router


class TopKRouter(Router):
    """p = softmax(W·x). Each token takes its `top_k` likeliest experts, with their p as gates."""

    @property
    def rule(self) -> str:  # type: ignore[override]
        return "softmax_top_k_renormalized" if self.renormalize else "softmax_top_k"
