"""What a fitted model answers. None of it imports scikit-learn, so `dubio predict` starts soon."""
