"""The MoE layer: a router and its experts' stacked weights."""
