"""Training and distillation: settings, the training loop and checkpoints."""
