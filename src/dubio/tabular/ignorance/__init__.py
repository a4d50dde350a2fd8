"""What a model does not know about a row, added to its answer in one way for every method."""
