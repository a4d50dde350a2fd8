"""Sums of many rows' outcomes, whose errors are partly shared and so do not cancel."""
