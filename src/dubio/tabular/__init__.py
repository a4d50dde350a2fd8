"""From a table to a calibrated model: encoding, the methods, and the estimators."""
