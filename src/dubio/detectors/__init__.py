"""Scores of how strange an input is. Importing each registers the tag that its files need."""

from dubio.detectors.combined import Detector
from dubio.detectors.energy import Energy
from dubio.detectors.mahalanobis import Mahalanobis
from dubio.detectors.max_softmax import MaxSoftmax
from dubio.detectors.nearest_neighbours import NearestNeighbours

__all__ = ["Detector", "Energy", "Mahalanobis", "MaxSoftmax", "NearestNeighbours"]
