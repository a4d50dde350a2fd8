"""The target's side of an estimator: from outcomes to what a method trains on, and back."""
