"""Dated tables: when each row is, which series it belongs to, and the model of later rows."""
