"""A small decoder-only language model, with MoE or dense FFNs."""
