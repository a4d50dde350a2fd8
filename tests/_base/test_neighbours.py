import pytest
import torch

from dubio._base.neighbours import nearest


@pytest.mark.parametrize("n", [3, 50, 1001])
def test_nearest_matches_a_full_sort(n):
    queries, points = torch.randn(70, 4).double(), torch.randn(n, 4)
    expected = torch.cdist(queries, points.double()).topk(3, largest=False)
    squares, positions = nearest(queries, points, 3)
    assert positions.equal(expected.indices)
    torch.testing.assert_close(squares.sqrt(), expected.values)
