"""Repairs of a model's confidence, fitted to rows that it never trained on."""
