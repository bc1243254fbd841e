"""Routing records: per-layer statistics of where the tokens went, and what can be concluded from them."""
