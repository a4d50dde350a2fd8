"""How much each of the user's columns adds to a row's prediction and to its uncertainty."""
