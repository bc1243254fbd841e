"""Routers, which choose each token's experts, and the capacity limit on their choices."""
