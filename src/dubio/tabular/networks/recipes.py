"""How large the network is and how it trains, from the table's size and its held-out loss."""

from dataclasses import dataclass, replace

from dubio.tabular.networks.network import Architecture, Layers
from dubio.tabular.problem import Problem

# A wider layer fits a long table better, and its time grows as the square of the width.
_WIDTH, _LONG_TABLE_WIDTH, _MAX_WIDTH = 64, 96, 192
_LONG_TABLE_ROWS = 20_000
# Frequencies help with sharp features, but past this many in all they dominate the time.
_FREQUENCIES, _MAX_PERIODIC_INPUTS = 6, 256
# Steps for 1,000 rows. They grow more slowly than the rows, which trades a little loss for time.
_STEPS, _STEP_GROWTH = 640, 0.35
_MIN_GENTLE_STEPS = 150
_ANCHORED_WIDTH, _ANCHORED_SHARE = 32, 0.25


@dataclass(frozen=True)
class Recipe:
    """The architecture's `members` counts those of one fold."""

    architecture: Architecture
    steps: int
    batch_size: int
    lr: float
    weight_decay: float


def flexible_recipe(
    problem: Problem, members: int = 2, layers: Layers = "plain", dropout: float = 0.0
) -> Recipe:
    """For precise data: sharp features and little regularisation."""
    n_rows, head = len(problem), problem.head
    width = _WIDTH if n_rows < _LONG_TABLE_ROWS or problem.is_hurried else _LONG_TABLE_WIDTH
    width = min(max(width, 6 * head.size), _MAX_WIDTH)
    n_frequencies = min(_FREQUENCIES, _MAX_PERIODIC_INPUTS // max(problem.layout.n_numbers, 1))
    architecture = Architecture(
        members, width, head.n_outputs, n_frequencies, 1.5, dropout=dropout, layers=layers
    )
    steps = int(min(max(_STEPS * (n_rows / 1000) ** _STEP_GROWTH, 200), 5000) * problem.effort)
    # Larger batches use the processor better, and each step teaches less for its rows.
    batch_size = 128 if n_rows < 4000 else 256
    batch_size = batch_size if n_rows < 150_000 else 1024
    if head.classifies:  # A label says less than a number, and so is overfitted sooner.
        return Recipe(architecture, steps, batch_size, lr=0.01, weight_decay=0.2)
    return Recipe(architecture, steps, batch_size, lr=0.02, weight_decay=0.01)


def anchored_recipe(problem: Problem) -> Recipe:
    """For the noise around another model's answer, which is smooth and soon learned."""
    head = problem.head
    architecture = Architecture(
        2, _ANCHORED_WIDTH, head.n_outputs, 0, 1.0, gating=12, anchored=True
    )
    flexible = flexible_recipe(problem)
    steps = max(int(_ANCHORED_SHARE * flexible.steps), _MIN_GENTLE_STEPS)
    lr, decay = (0.003, 0.5) if head.classifies else (0.01, 0.3)
    return Recipe(architecture, steps, flexible.batch_size, lr, decay)


def gentle_recipe(problem: Problem, flexible: Recipe, best_at: float) -> Recipe:
    """For noisy data, where `flexible` was at its best after this share of its steps."""
    steps = max(int(flexible.steps * min(3 * best_at, 0.7)), _MIN_GENTLE_STEPS)
    architecture = flexible.architecture
    if problem.head.classifies:
        architecture = replace(architecture, dropout=0.3, gating=30)
        return replace(flexible, architecture=architecture, steps=steps, lr=0.003)
    n_frequencies = min(architecture.n_frequencies, 3)
    smooth = replace(architecture, max_frequency=0.2, n_frequencies=n_frequencies, gating=12)
    # Strong decay suits few rows. Over many steps it would erase what they teach.
    decay = (_MIN_GENTLE_STEPS / steps) ** 2
    return Recipe(smooth, steps, flexible.batch_size, lr=0.01, weight_decay=decay)
