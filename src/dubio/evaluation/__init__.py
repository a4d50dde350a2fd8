"""Judging a model on rows whose outcomes are known: scores, verdicts and the report."""
