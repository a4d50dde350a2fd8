"""Exact nearest neighbours, at close to the speed of the matrix product that compares the rows."""

import math

import torch
from torch import Tensor

from dubio._base.chunks import overridable

# Larger passes hide more of Python's overhead, and smaller ones stay in cache.
_CELLS_PER_PASS = 1 << 20
_SPARE = 4  # More candidates cost time, and make up for more of float32's misorderings.


@overridable
def nearest(queries: Tensor, points: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The squared distances and positions of the `k` nearest points, each `[N, k]`, nearest first.

    The search runs in float32 and the distances are then recomputed, so centre the points.
    """
    wanted = min(k + _SPARE, len(points))
    depth = max(int(math.sqrt(len(points) / wanted) / 1.5), 1)
    width = math.ceil(len(points) / depth)
    # Squared norms ride along as one more column, and padding is far from every query.
    table = torch.zeros(
        depth * width, points.shape[1] + 1, dtype=torch.float32, device=points.device
    )
    table[: len(points), :-1] = -2 * points
    table[: len(points), -1] = points.square().sum(1)
    table[len(points) :, -1] = 1e30
    offsets = torch.arange(depth, device=points.device)[:, None] * width
    # For wide rows, the candidates' coordinates outweigh the table of distances.
    per_query = max(len(table), 3 * wanted * points.shape[1])
    size = max(_CELLS_PER_PASS // per_query, 32) * (64 if points.is_cuda else 1)
    squares, positions = [], []
    for chunk in queries.split(size):
        gaps = torch.nn.functional.pad(chunk.float(), (0, 1), value=1) @ table.T
        # A minimum is far quicker than a sort, and the nearest lie in the columns of least minima.
        columns = gaps.unflatten(1, (depth, width)).amin(1).topk(wanted, largest=False)[1]
        pool = (offsets + columns[:, None]).flatten(1)
        found = pool.gather(1, gaps.gather(1, pool).topk(wanted, largest=False)[1])
        exact, order = (points[found] - chunk[:, None]).square().sum(-1).topk(k, largest=False)
        squares.append(exact)
        positions.append(found.gather(1, order))
    return torch.cat(squares), torch.cat(positions)


def nearest_apart(
    queries: Tensor, query_parts: Tensor, points: Tensor, point_parts: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """Like `nearest`, but each query sees only the points outside its own part."""
    squares = queries.new_empty(len(queries), k)
    positions = torch.empty_like(squares, dtype=torch.long)
    for part in query_parts.unique():
        rows = query_parts == part
        others = (point_parts != part).nonzero()[:, 0]
        squares[rows], found = nearest(queries[rows], points[others], k)
        positions[rows] = others[found]
    return squares, positions


def fewest_apart(parts: Tensor) -> int:
    """The most neighbours that `nearest_apart` can find for every part."""
    return len(parts) - int(parts.bincount().max())
