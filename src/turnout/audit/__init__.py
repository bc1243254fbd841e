"""Measuring where a finished model sends some text, or where a log says that it went."""
