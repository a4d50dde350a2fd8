"""Scores of how strange an input is to a trained network. Higher is stranger."""
