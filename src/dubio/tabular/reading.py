"""Table files, a batch of rows at a time. Cells of a text file stay text, as they were typed."""

import io
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from dubio.checks import listed
from dubio.storage import PathLike
from dubio.tabular import cells, columns
from dubio.tabular.frames import MAX_COLUMNS

BATCH_ROWS = 65_536
MAX_ROW_BYTES = 2_000_000
PARQUET, JSON_LINES = (".parquet", ".pq"), (".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_BLOCK = 1 << 20


def read_table(path: PathLike, dialect: cells.Dialect | None = None) -> pd.DataFrame:
    """Read CSV, TSV, Parquet, xlsx or JSON Lines, compressed or not, as the command line does.

    Columns of numbers and of dates are converted. Codes such as 007 stay text.
    """
    frame = read_cells(path)
    dialect = settled_dialect(frame, dialect or cells.Dialect())
    for name in frame:
        frame[name] = columns.typed(dialect.blanked(frame[name]), dialect)
    return frame


def read_cells(path: PathLike) -> pd.DataFrame:
    return pd.concat(read_batches(path))


def settled_dialect(frame: pd.DataFrame, dialect: cells.Dialect) -> cells.Dialect:
    """Semicolons go with either decimal mark, so there 1,234 needs other cells to explain it."""
    dialect = dialect.settled(frame)
    if dialect.decimal is None and frame.attrs.get("separator") == ";":
        for name, values in frame.items():
            if (cell := cells.reads_two_ways(values)) is not None:
                raise ValueError(
                    f"column {name!r} holds {cell!r}, which reads with either decimal mark; "
                    "pass --decimal . or --decimal , (in Python, dubio.Dialect(decimal=...))"
                )
    return dialect


def read_batches(path: PathLike) -> Iterator[pd.DataFrame]:
    """At least one batch, with rows numbered from zero throughout. "-" is standard input."""
    source = Path(path)
    if str(path) != "-" and not source.exists():
        raise FileNotFoundError(f"there is no file at {path}")
    suffixes = {suffix.lower() for suffix in source.suffixes[-2:]}
    frames: Iterator[pd.DataFrame]
    if source.is_dir() or source.suffix.lower() in PARQUET:
        frames = chain.from_iterable(read_piece(*piece) for piece in parquet_pieces(source))
    elif source.suffix.lower() in _WORKBOOKS:
        frames = _under_header(_sheet(source), source)
    elif not suffixes.isdisjoint(JSON_LINES):
        frames = _json_lines(source)
    else:
        frames = _under_header(_separated(source), source)
    start = 0
    for frame in frames:
        frame.index = pd.RangeIndex(start, start := start + len(frame))
        yield frame


def parquet_pieces(source: Path) -> list[tuple[Path, Path, list[int]]]:
    """The arguments of `read_piece`: each file's row groups, joined into runs of useful size."""
    import pyarrow.dataset

    pieces: list[tuple[Path, Path, list[int]]] = []
    with _explained(source, "Parquet", pa.ArrowException):
        for part in sorted(pyarrow.dataset.dataset(source).get_fragments(), key=lambda f: f.path):
            each = max(BATCH_ROWS * part.num_row_groups // max(part.metadata.num_rows, 1), 1)
            groups = list(range(part.num_row_groups))
            starts = range(0, max(len(groups), 1), each)
            pieces += [(source, Path(part.path), groups[start : start + each]) for start in starts]
    if not pieces:
        raise ValueError(f"the folder {source} holds no Parquet files")
    return pieces


def read_piece(source: Path, path: Path, groups: list[int]) -> Iterator[pd.DataFrame]:
    import pyarrow.parquet

    # Folders named key=value stand for a column that their files leave out.
    folders = (part.partition("=") for part in path.relative_to(source).parts[:-1])
    keys = {key: unquote(value) for key, found, value in folders if found}
    with _explained(path, "Parquet", pa.ArrowException), pyarrow.parquet.ParquetFile(path) as file:
        empty = [pa.RecordBatch.from_pylist([], file.schema_arrow)]
        for batch in file.iter_batches(BATCH_ROWS, groups) if file.metadata.num_rows else empty:
            frame = batch.to_pandas(types_mapper=_exact_type, ignore_metadata=True)
            yield frame.drop(columns="__index_level_0__", errors="ignore").assign(**keys)


def _exact_type(kind: pa.DataType) -> Any:
    """Arrow's own types keep whole numbers whole beside a gap."""
    return (
        None if pa.types.is_dictionary(kind) or pa.types.is_timestamp(kind) else pd.ArrowDtype(kind)
    )


def _sheet(source: Path) -> Iterator[pd.DataFrame]:
    from python_calamine import CalamineError

    with _explained(source, "a workbook", CalamineError):
        yield pd.read_excel(source, header=None, dtype=object, na_filter=False, engine="calamine")


def _json_lines(source: Path) -> Iterator[pd.DataFrame]:
    with _as_utf8(source, "JSON Lines") as (database, path):
        rows = database.sql("from read_json(?, format='nd', sample_size=-1)", params=[path])
        for batch in rows.to_arrow_reader(BATCH_ROWS):
            yield batch.to_pandas(types_mapper=_exact_type)


def _separated(source: Path) -> Iterator[pd.DataFrame]:
    """Every line, the header among them, so that no guess can skip a row."""
    options = f"""quote='"', comment='', all_varchar=true, max_line_size={MAX_ROW_BYTES}"""
    with _as_utf8(source, "CSV") as (database, path):
        sniffed = f"select Delimiter from sniff_csv(?, {options}, ignore_errors=true)"
        separator = database.execute(sniffed, [path]).fetchone()[0]
        options += ", delim=?, header=false, skip=0, null_padding=true, parallel=false"
        rows = database.sql(f"from read_csv(?, {options})", params=[path, separator])
        for batch in rows.to_arrow_reader(BATCH_ROWS):
            frame = batch.to_pandas(types_mapper=_exact_type)
            frame.attrs["separator"] = separator
            yield frame


@contextmanager
def _as_utf8(source: Path, kind: str) -> Iterator[tuple[Any, str]]:
    """A database, and an uncompressed UTF-8 copy of the file with plain line ends."""
    import duckdb
    from charset_normalizer import from_bytes

    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="dubio-")))
        stack.enter_context(_explained(source, kind, duckdb.Error, UnicodeError, EOFError))
        raw = stack.enter_context((folder / "raw").open("w+b"))
        _unpack(source, raw)
        raw.seek(0)
        blocks = iter(lambda: raw.read(_BLOCK) + raw.readline(_BLOCK), b"")
        telling = next((b for b in blocks if not b.isascii() or b"\0" in b), b"")
        if telling.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in telling:
            telling = telling[:4096]
        match = from_bytes(telling, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=9).best()
        if match is None or "\0" in str(match):
            raise ValueError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252")
        raw.seek(0)
        text = io.TextIOWrapper(raw, match.encoding.replace("utf_8", "utf_8_sig"))
        with (folder / "text").open("w", encoding="utf-8", newline="\n") as copy:
            shutil.copyfileobj(text, copy)
        if (folder / "text").stat().st_size == 0:
            raise ValueError(f"{source} is empty")
        yield stack.enter_context(duckdb.connect()), str(folder / "text")


def _unpack(source: Path, copy: IO[bytes]) -> None:
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    if str(source) == "-":
        shutil.copyfileobj(sys.stdin.buffer, copy)
        return
    with source.open("rb") as file, _explained(source, "the file that its name says", Exception):
        shutil.copyfileobj(compr[infer_compression(source.name)](file, mode="rb"), copy)


@contextmanager
def _explained(source: Path, kind: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        cause = " ".join(str(error).split("Possible")[0].split())[:200]
        raise ValueError(f"cannot read {source} as {kind}: {cause}") from None


def _under_header(grids: Iterator[pd.DataFrame], source: Path) -> Iterator[pd.DataFrame]:
    """Find the header below any title, and leave out empty rows and unnamed empty columns."""
    top = next(grids, pd.DataFrame())
    if top.shape[1] > MAX_COLUMNS:
        raise ValueError(f"{source} has {top.shape[1]:,} columns; the limit is {MAX_COLUMNS:,}")
    filled = _filled(top.iloc[:100]).sum(axis=1).to_numpy()
    if not filled.any():
        raise ValueError(f"{source} is empty")
    header = int((filled > filled.max() / 2).argmax())
    if filled.max() == 2 and header and _filled(top.iloc[header - 1 :][:1]).iloc[0, -1]:
        header -= 1  # A two-column table whose first column is an unnamed index.
    names = [" ".join(str(name).split()) if pd.notna(name) else "" for name in top.iloc[header]]
    last = max(position for position, name in enumerate(names) if name)
    used = _filled(top.iloc[header:]).any().to_numpy()
    kept = [i for i, name in enumerate(names) if name or (used[i] and i < last)]
    labels = pd.Index([names[i] or f"Unnamed: {i}" for i in kept], dtype=object)
    if labels.has_duplicates:
        twice = listed(list(labels[labels.duplicated()].unique()))
        raise ValueError(f"{source} has more than one column named {twice}; rename or drop one")
    for grid in chain([top.iloc[header + 1 :]], grids):
        present = _filled(grid)
        stray = present.drop(columns=grid.columns[kept]).any(axis=1)
        if stray.any():
            row = ", ".join(map(str, grid[stray].iloc[0].dropna()))[:80]
            raise ValueError(
                f"{source} has a row with more cells than the header has names ({row}); "
                "name the column, or quote cells that hold the separator"
            )
        rows = present.any(axis=1)
        # With one column, or no values at all, an empty row is the only way to write a gap.
        rows |= len(kept) == 1 or ((grid.index[:1] == header + 1).any() and not rows.any())
        yield grid.loc[rows.to_numpy()].iloc[:, kept].set_axis(labels, axis=1)


def _filled(grid: pd.DataFrame) -> pd.DataFrame:
    marks = {
        name: values.astype("string[pyarrow]").str.strip().fillna("").ne("").to_numpy(bool)
        for name, values in grid.items()
    }
    return pd.DataFrame(marks, index=grid.index)
