"""Pruning and quantising single layers, in Turnout's and transformers' models alike."""
