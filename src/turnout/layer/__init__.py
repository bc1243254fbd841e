"""The layer: a router and a bank of experts."""
