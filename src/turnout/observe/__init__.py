"""Watching a model's MoE layers while it runs."""
