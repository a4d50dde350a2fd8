"""What `Regressor` and `Classifier` learn, how they learn it, and how outcomes update it."""
