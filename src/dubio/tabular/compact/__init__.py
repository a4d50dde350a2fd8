"""Distilling a fitted model into one small network, which keeps its answers and its caution."""
