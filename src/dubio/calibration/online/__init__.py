"""Following a model's errors as outcomes arrive: their level, their spread and their coverage."""
