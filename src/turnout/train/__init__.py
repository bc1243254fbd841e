"""Text, the training loop, and checkpoints."""
