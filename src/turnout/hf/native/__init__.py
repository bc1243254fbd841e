"""The native fast paths of transformers models: whole decoding steps, and single MoE blocks."""
