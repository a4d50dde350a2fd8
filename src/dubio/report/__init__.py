"""One HTML page that says whether a model can be trusted on a table."""
