"""The commands and their options."""

import gc
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from dubio import __version__

if TYPE_CHECKING:
    from dubio.files.cells import Dialect

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


_METHODS = "ensemble, gp, variational, dropout, mcmc or laplace"
_PLAUSIBILITY = {"plausibility": "logistic", "plausibility-local": "local"}


class Task(StrEnum):
    auto = "auto"
    regression = "regression"
    classification = "classification"


Data = Annotated[Path, Argument(help="CSV, TSV, Parquet, xlsx, JSON or - (standard input).")]
ModelFile = Annotated[Path, Argument(help="A model written by `dubio fit`.")]
Level = Annotated[float, Option(help="The share of outcomes that intervals and sets should cover.")]
Target = Annotated[list[str], Option("--target", "-t", help="The column to predict. May repeat.")]
TaskOption = Annotated[Task, Option(help="Predict a number or a class.")]
Drop = Annotated[list[str] | None, Option(help="A column to leave out. May repeat.")]
Categorical = Annotated[list[str] | None, Option(help="A column of categories. May repeat.")]
Group = Annotated[str | None, Option(help="A column whose equal values are held out together.")]
Time = Annotated[str | None, Option(help="The column that orders the rows, if it is not found.")]
Missing = Annotated[list[str] | None, Option(help="A value that stands for a gap. May repeat.")]
Decimal = Annotated[str | None, Option(help="The decimal mark, if the numbers leave it open.")]
DayFirst = Annotated[
    bool | None, Option("--day-first/--month-first", help="The order in dates that leave it open.")
]
Sheet = Annotated[str | None, Option(help="A workbook's sheet, by name or number.")]
Header = Annotated[
    int | None, Option(min=1, metavar="ROW", help="The row that holds the names, counted from 1.")
]
NoHeader = Annotated[bool, Option("--no-header", help="No row holds names: use x0, x1, ...")]
Device = Annotated[str, Option(help="Where to train, such as cuda.")]
TimeLimit = Annotated[float | None, Option(help="Seconds to fit in, roughly.")]
Scheduler = Annotated[str | None, Option(help="The address of a Dask scheduler to work on.")]
OutputModel = Annotated[Path, Option("--output", "-o", help="Where to write the model.")]
OutputTable = Annotated[Path, Option("--output", "-o", help="CSV, TSV, Parquet, xlsx or JSON.")]
Method = Annotated[
    str, Option(help=f"Such as {_METHODS}; for classes, {' or '.join(_PLAUSIBILITY)}.")
]
Methods = Annotated[list[str] | None, Option(help="A method to try; all by default. May repeat.")]
Noise = Annotated[str, Option(help="auto, mixture, normal, student_t, lognormal or count.")]
Smallest = Annotated[
    bool, Option("--no-per-class", help="Give the smallest sets, which may miss a rare class.")
]
Seed = Annotated[int, Option(help="The same seed gives the same model.")]


@app.callback(invoke_without_command=True)
def root(version: Annotated[bool, Option("--version", help="Show the version.")] = False) -> None:
    """Predictions that say how sure they are, and why."""
    if version:
        print(f"dubio {__version__}")


@app.command()
def fit(
    data: Data,
    target: Target,
    output: OutputModel,
    task: TaskOption = Task.auto,
    method: Method = "ensemble",
    likelihood: Noise = "auto",
    bounds: Annotated[str, Option(help="auto, none, or LOW:HIGH such as 0: or 0:100.")] = "auto",
    drop: Drop = None,
    categorical: Categorical = None,
    group: Group = None,
    time: Time = None,
    weight: Annotated[str | None, Option(help="A column of row weights.")] = None,
    missing: Missing = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    header: Header = None,
    no_header: NoHeader = False,
    day_first: DayFirst = None,
    device: Device = "cpu",
    time_limit: TimeLimit = None,
    seed: Seed = 0,
    keep_rows: Annotated[
        bool, Option("--keep-rows", help="Let the model hold training rows, if that improves it.")
    ] = False,
) -> None:
    """Train a model on a table, and print its held-out quality."""
    from dubio.cli import fitting, paths
    from dubio.cli.training_table import TrainingTable
    from dubio.tabular.estimators import AnyEstimator

    paths.check_output(output, data)
    dialect = _dialect(decimal, sheet, header, no_header, day_first, missing)
    table = TrainingTable.read(data, target, task, dialect, drop, categorical, group, time, weight)
    options = fitting.noise_options(table, likelihood, bounds)
    if method in _PLAUSIBILITY:
        model: AnyEstimator = table.fit_plausibility(_PLAUSIBILITY[method])
    else:
        options |= {"device": device, "time_limit": time_limit, "random_state": seed}
        model = table.fit(slice(None), method=method, keep_rows=keep_rows, **options)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        model.save(output)
    fitting.print_summary(model, output, [str(warning.message) for warning in caught])


@app.command()
def predict(
    model: ModelFile,
    data: Data,
    output: OutputTable = Path("-"),
    level: Level = 0.9,
    no_per_class: Smallest = False,
    quantile: Annotated[
        list[float] | None, Option(help="Add this quantile, such as 0.99. May repeat.")
    ] = None,
    above: Annotated[
        list[float] | None, Option(help="Add the chance of an outcome above this. May repeat.")
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Add what each column contributes to each answer.")
    ] = False,
    explain_for: Annotated[
        str | None, Option(metavar="NAME", help="Explain this class, or this one of the targets.")
    ] = None,
    total: Annotated[
        bool, Option("--total", help="Write the sum of all rows, or each class's count, instead.")
    ] = False,
    by: Annotated[
        list[str] | None, Option(help="Write a total for each value of this column. May repeat.")
    ] = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    header: Header = None,
    no_header: NoHeader = False,
    scheduler: Scheduler = None,
) -> None:
    """Add predictions and their uncertainty to each row of a table."""
    with _importing():
        from dubio.cli import answers, paths, predicting
        from dubio.tabular.answering.opening import predictor_in

    paths.check_output(output, data, model)
    dialect = _dialect(decimal, sheet, header, no_header)
    explain = explain or explain_for is not None
    asked = answers.Asked(
        level, _per_class(no_per_class), quantile or [], above or [], explain, explain_for
    )
    opened = predictor_in(model) or paths.open_model(model)
    if not (total or by):
        predicting.predict_file(opened, data, output, asked, scheduler, dialect)
    elif quantile or above or explain or scheduler:
        raise ValueError("a total takes no --quantile, --above, --explain or --scheduler")
    else:
        predicting.total_file(opened, data, output, level, by or [], dialect)


@app.command()
def evaluate(
    model: ModelFile,
    data: Data,
    level: Level = 0.9,
    no_per_class: Smallest = False,
    json: Annotated[bool, Option("--json", help="Print the scores as JSON.")] = False,
    report: Annotated[Path | None, Option(help="Also write a verdict as one HTML page.")] = None,
    show: Annotated[
        list[str] | None, Option(help="A column to add to the report. May repeat.")
    ] = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    header: Header = None,
    no_header: NoHeader = False,
) -> None:
    """Score a model on new rows. With no outcomes, show drift and the scores to expect."""
    from dubio.cli import evaluating, outcomes, paths

    if report is not None:
        paths.check_output(report, data, model)
    dialect = _dialect(decimal, sheet, header, no_header)
    opened = outcomes.calibrated(paths.open_model(model), "score")
    per_class = _per_class(no_per_class)
    found = evaluating.score_file(opened, data, level, report, dialect, show or [], per_class)
    evaluating.print_report(found, json)


@app.command()
def update(
    model: ModelFile,
    data: Data,
    output: OutputModel,
    decimal: Decimal = None,
    sheet: Sheet = None,
    header: Header = None,
    no_header: NoHeader = False,
) -> None:
    """Learn from outcomes that have arrived, without training again."""
    from dubio.cli import outcomes, paths

    paths.check_output(output, data)
    opened = outcomes.calibrated(paths.open_model(model), "update")
    outcomes.update_file(opened, data, output, _dialect(decimal, sheet, header, no_header))


@app.command()
def calibrate(
    model: ModelFile,
    data: Data,
    output: OutputModel,
    by: Annotated[str | None, Option(help="A column whose groups should each be covered.")] = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    header: Header = None,
    no_header: NoHeader = False,
) -> None:
    """Base intervals and sets on fresh rows, which guarantees their coverage."""
    from dubio.cli import outcomes, paths

    paths.check_output(output, data)
    opened = outcomes.calibrated(paths.open_model(model), "calibrate")
    outcomes.calibrate_file(opened, data, output, by, _dialect(decimal, sheet, header, no_header))


@app.command()
def compact(
    model: ModelFile,
    data: Data,
    output: OutputModel,
    decimal: Decimal = None,
    sheet: Sheet = None,
    header: Header = None,
    no_header: NoHeader = False,
) -> None:
    """Distil a model into one small, fast network. The table needs no target column."""
    from dubio.cli import compacting, outcomes, paths

    paths.check_output(output, data)
    opened = outcomes.calibrated(paths.open_model(model), "compact")
    compacting.compact_file(opened, data, output, _dialect(decimal, sheet, header, no_header))


@app.command()
def info(
    model: ModelFile,
    json: Annotated[bool, Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Show what a model file holds."""
    from dubio.cli import describing

    describing.print_file(model, json)


@app.command()
def compare(
    data: Data,
    target: Target,
    task: TaskOption = Task.auto,
    method: Methods = None,
    folds: Annotated[int, Option(min=2, help="How many folds to score on.")] = 5,
    level: Level = 0.9,
    drop: Drop = None,
    categorical: Categorical = None,
    group: Group = None,
    time: Time = None,
    missing: Missing = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    header: Header = None,
    no_header: NoHeader = False,
    day_first: DayFirst = None,
    jobs: Annotated[int, Option(help="How many fits to run at once.")] = 1,
    scheduler: Scheduler = None,
    device: Device = "cpu",
    time_limit: TimeLimit = None,
    seed: Seed = 0,
) -> None:
    """Score the methods on the same folds of a table."""
    from dubio.cli import comparing
    from dubio.cli.training_table import TrainingTable

    dialect = _dialect(decimal, sheet, header, no_header, day_first, missing)
    table = TrainingTable.read(data, target, task, dialect, drop, categorical, group, time)
    options = {"device": device, "time_limit": time_limit, "random_state": seed}
    comparing.compare(table, method, folds, level, jobs, scheduler, **options)


@app.command()
def export(
    model: ModelFile,
    output: Annotated[Path, Option("--output", "-o", help="Where to write the ONNX file.")],
    level: Level = 0.9,
    no_per_class: Smallest = False,
) -> None:
    """Write a model as an ONNX graph, to serve without Python."""
    from dubio.cli import paths
    from dubio.export.onnx_file import export_onnx

    paths.check_output(output, model)
    export_onnx(paths.open_model(model), output, level=level, per_class=_per_class(no_per_class))


@contextmanager
def _importing() -> Iterator[None]:
    """Imports make a great many objects and no garbage, so collecting it would only take time."""
    is_first = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if is_first:
            gc.freeze()
        gc.enable()


def _per_class(smallest: bool) -> bool | None:
    return False if smallest else None


def _dialect(
    decimal: str | None,
    sheet: str | None,
    header: int | None,
    no_header: bool,
    day_first: bool | None = None,
    missing: list[str] | None = None,
) -> "Dialect":
    from dubio.files.cells import Dialect

    if header and no_header:
        raise ValueError("pass --header or --no-header, not both")
    if no_header:
        return Dialect(decimal, day_first, missing or [], sheet, None)
    return Dialect(decimal, day_first, missing or [], sheet, header or "auto")


def main() -> None:
    """A user's mistake is one line and a non-zero exit."""
    # Left to itself, a signal would end the process before it could remove a half-written file.
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        status = app(prog_name="dubio", standalone_mode=False)
    except (ValueError, TypeError, OSError, MemoryError, ImportError) as error:
        _fail(str(error) or type(error).__name__, 1)
    except Exception as error:
        if not hasattr(error, "format_message"):
            raise
        if len(sys.argv) == 1:
            print(error.format_message())
            sys.exit(2)
        _fail(error.format_message(), 2)
    sys.exit(status if isinstance(status, int) else 0)


def _fail(message: str, status: int) -> None:
    print(f"dubio: {' '.join(message.split())}", file=sys.stderr)
    sys.exit(status)
