"""Inference with whole MoE blocks and decoder layers in one call of the CPU kernel."""
