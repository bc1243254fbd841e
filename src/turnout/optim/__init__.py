"""Muon for stacked experts, and the split of a model's parameters between it and AdamW."""
