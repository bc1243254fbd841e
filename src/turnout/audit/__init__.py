"""Audits: measuring a trained model's routing, by running it on text or by reading a router log."""
