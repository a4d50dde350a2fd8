"""`dubio compact`."""

from dataclasses import replace
from pathlib import Path

from dubio.cli.describing import print_fidelity
from dubio.cli.display import say
from dubio.cli.predicting import inputs_of
from dubio.files.cells import Dialect
from dubio.files.reading import read_cells
from dubio.tabular.estimators.classifier import Classifier
from dubio.tabular.estimators.regressor import Regressor


def compact_file(model: Classifier | Regressor, data: Path, output: Path, dialect: Dialect) -> None:
    table = read_cells(data, replace(dialect, missing=model.fitted_.encoder.dialect.missing))
    compact = model.compact(inputs_of(model, table, dialect.decimal))
    compact.save(output)
    print_fidelity(compact.fidelity_)
    for note in compact.notes_[len(model.notes_) :]:
        say(f"Note: {note}")
    say(f"Saved to {output}")
