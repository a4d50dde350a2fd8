"""What detectors read from a network and its training rows."""
