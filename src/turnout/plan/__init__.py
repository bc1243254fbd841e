"""Estimate an MoE's memory, load and step time, by formula and by simulation. No weights are loaded."""

from turnout.plan.estimator import estimate
from turnout.plan.hardware import Hardware
from turnout.plan.plan import Plan

__all__ = ["Hardware", "Plan", "estimate"]
