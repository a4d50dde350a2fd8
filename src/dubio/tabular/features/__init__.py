"""The inputs' side of an estimator: from a table's columns to one matrix."""
