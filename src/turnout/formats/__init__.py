"""Narrow number formats."""

from turnout.formats.fp8 import FP8, MXFP8

__all__ = ["FP8", "MXFP8"]
