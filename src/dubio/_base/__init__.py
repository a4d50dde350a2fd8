"""Tools that every other part uses. None of them knows what a model is."""
