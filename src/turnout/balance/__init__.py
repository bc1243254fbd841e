"""Balancing losses, and their delivery."""
