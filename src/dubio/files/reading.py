"""Table files, a batch of rows at a time. Cells of a text file stay text, as they were typed."""

import io
import json
import shutil
import sys
import warnings
import zipfile
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from dubio._base.checks import listed
from dubio._base.output import PathLike
from dubio.files import cells
from dubio.files.dates import date_style
from dubio.files.grids import under_header
from dubio.files.table import MAX_COLUMNS, Table

Batches = Generator[Table, None, None]
# A Parquet file or folder, one of its files, and some of that file's row groups.
Piece = tuple[Path, Path, list[int]]

BATCH_ROWS = 65_536
_SNIFFED_BYTES = 8000
PARQUET, JSON_LINES = (".parquet", ".pq"), (".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm")
_GAP_IN_FOLDER_NAME = "__HIVE_DEFAULT_PARTITION__"
_BLOCK = 1 << 20


def read_table(path: PathLike, dialect: cells.Dialect | None = None) -> pd.DataFrame:
    """Read CSV, TSV, Parquet, xlsx or JSON Lines, compressed or not, as the command line does.

    Columns of numbers and of dates are converted. Codes such as 007 stay text.
    """
    table = read_cells(path)
    dialect = settled_dialect(table, dialect or cells.Dialect())
    typed = {name: _typed(dialect.blanked(own), dialect) for name, own in table.frame.items()}
    return pd.DataFrame(typed, table.frame.index, table.frame.columns, copy=False)


def _typed(values: pd.Series, dialect: cells.Dialect) -> pd.Series:
    """The column as numbers or dates if it holds them, and otherwise as tidy text."""
    if isinstance(values.dtype, pd.CategoricalDtype) or values.dtype.kind in "bM":
        return values
    if not cells.zero_padded(values) and (style := cells.number_style(values, dialect)):
        numbers = style.read(values)
        if not (abs(numbers) >= 2**53).any():
            return numbers.astype("int64") if (numbers == numbers.round()).all() else numbers
        # Floats would change the digits of a long id.
        is_id = values.dtype.kind in "OU" and all(t.isdecimal() for t in cells.distinct(values)[1])
        return values if is_id or values.dtype.kind in "iuf" else numbers
    if dates := date_style(values, dialect):
        return pd.to_datetime(dates.read(values), unit="s").round("us")
    return cells.tidied(values)


def read_cells(path: PathLike) -> Table:
    batches = list(read_batches(path))
    return batches[0].holding(pd.concat(batch.frame for batch in batches))


def settled_dialect(table: Table, dialect: cells.Dialect) -> cells.Dialect:
    """Semicolons go with either decimal mark, so there 1,234 needs other cells to explain it."""
    dialect = dialect.settled(table.frame)
    if dialect.decimal is None and table.separator == ";":
        for _, values in table.frame.items():
            cells.check_one_reading(values)
    return dialect


def read_batches(path: PathLike) -> Batches:
    """At least one batch, with rows numbered from zero throughout. "-" is standard input."""
    source = Path(path)
    if str(path) != "-" and not source.exists():
        raise FileNotFoundError(f"there is no file at {path}")
    suffixes = {suffix.lower() for suffix in source.suffixes[-2:]}
    has_names = True
    if is_parquet(source):
        batches = (batch for piece in parquet_pieces(source) for batch in read_piece(*piece))
    elif not suffixes.isdisjoint(JSON_LINES):
        batches = _json_lines(source)
    else:
        batches = (_sheet if source.suffix.lower() in _WORKBOOKS else _separated)(source)
        has_names = False
    start = 0
    with closing(batches):
        for batch in batches if has_names else under_header(batches, source):
            batch.frame.index = pd.RangeIndex(start, start + len(batch.frame))
            start += len(batch.frame)
            yield batch


def is_parquet(source: Path) -> bool:
    return source.is_dir() or source.suffix.lower() in PARQUET


def parquet_pieces(source: Path) -> list[Piece]:
    """The arguments of `read_piece`: each file's row groups, joined into runs of useful size."""
    import pyarrow.dataset

    pieces: list[Piece] = []
    with _explained(source, "Parquet", pa.ArrowException):
        for part in sorted(pyarrow.dataset.dataset(source).get_fragments(), key=lambda f: f.path):
            each = max(BATCH_ROWS * part.num_row_groups // max(part.metadata.num_rows, 1), 1)
            groups = list(range(part.num_row_groups))
            starts = range(0, max(len(groups), 1), each)
            pieces += [(source, Path(part.path), groups[start : start + each]) for start in starts]
    if not pieces:
        raise ValueError(f"the folder {source} holds no Parquet files")
    return pieces


def read_piece(source: Path, path: Path, groups: list[int]) -> Batches:
    import pyarrow.parquet

    # Folders named key=value stand for a column that their files leave out.
    folders = (part.partition("=") for part in path.relative_to(source).parts[:-1])
    keys = {key: _key_value(value) for key, found, value in folders if found}
    with _explained(path, "Parquet", pa.ArrowException), pyarrow.parquet.ParquetFile(path) as file:
        empty = [pa.RecordBatch.from_pylist([], file.schema_arrow)]
        for batch in file.iter_batches(BATCH_ROWS, groups) if file.metadata.num_rows else empty:
            frame = batch.to_pandas(types_mapper=_exact_type, ignore_metadata=True)
            unnamed = frame.columns[frame.columns.str.fullmatch(r"__index_level_\d+__")]
            counters = [name for name in unnamed if frame[name].dtype.kind == "i"]
            yield Table(frame.drop(columns=counters).assign(**keys))


def _key_value(text: str) -> str:
    return "" if text == _GAP_IN_FOLDER_NAME else unquote(text)


def _exact_type(kind: pa.DataType) -> pd.ArrowDtype | None:
    """Arrow's own types keep whole numbers whole beside a gap."""
    usual = pa.types.is_dictionary(kind) or pa.types.is_timestamp(kind)
    return None if usual else pd.ArrowDtype(kind)


def _sheet(source: Path) -> Batches:
    # openpyxl warns of styles and extensions that it skips, which hold no values.
    with _explained(source, "a workbook", Exception), warnings.catch_warnings(action="ignore"):
        grid = pd.read_excel(source, header=None, dtype=object, na_filter=False, engine="openpyxl")
    yield Table(grid)


def _json_lines(source: Path) -> Batches:
    with _as_text(source) as text, _explained(source, "JSON Lines", ValueError, TypeError):
        records = map(json.loads, filter(str.strip, text))
        names = None
        while (batch := list(islice(records, BATCH_ROWS))) or names is None:
            frame = pd.DataFrame(batch, dtype=object)
            if names is not None and len(late := frame.columns.difference(names)):
                raise ValueError(f"the key {late[0]!r} first appears after row {BATCH_ROWS:,}")
            names = frame.columns if names is None else names
            yield Table(frame.reindex(columns=names))


def _separated(source: Path) -> Batches:
    """Every line, the header among them, so that no guess can skip a row."""
    from clevercsv import Detector

    with _as_text(source) as text, _explained(source, "CSV", pd.errors.ParserError):
        lines = text.readlines(_SNIFFED_BYTES)
        lines += islice(text, max(5 - len(lines), 0))
        found = Detector().detect("".join(lines)[: 8 * _SNIFFED_BYTES], delimiters=list(",;\t|"))
        separator = (found and found.delimiter) or ","
        # Quoted separators make this too many, and the empty columns are dropped later.
        width = min(max(line.count(separator) for line in lines) + 2, MAX_COLUMNS + 2)
        text.seek(0)
        options = {"dtype": "string[pyarrow]", "na_filter": False, "skip_blank_lines": False}
        frames = pd.read_csv(
            text, sep=separator, names=range(width), chunksize=BATCH_ROWS, **options
        )
        for frame in frames:
            if not isinstance(frame.index, pd.RangeIndex) or frame.shape[1] > MAX_COLUMNS + 1:
                raise ValueError(f"{source} has too many columns; the limit is {MAX_COLUMNS:,}")
            yield Table(frame, separator=separator)


@contextmanager
def _as_text(source: Path) -> Iterator[IO[str]]:
    """The file uncompressed and decoded. Its first block that is not ASCII tells the encoding."""
    from charset_normalizer import from_bytes

    with TemporaryFile() as raw, _explained(source, "text", UnicodeError):
        _unpack(source, raw)
        if not raw.tell():
            raise ValueError(f"{source} is empty")
        raw.seek(0)
        blocks = iter(lambda: raw.read(_BLOCK) + raw.readline(_BLOCK), b"")
        telling = next((b for b in blocks if not b.isascii() or b"\0" in b), b"")
        telling = telling[:4096] if b"\0" in telling else telling
        match = from_bytes(telling, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=9).best()
        if match is None or "\0" in str(match):
            raise ValueError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252")
        raw.seek(0)
        yield io.TextIOWrapper(raw, match.encoding.replace("utf_8", "utf_8_sig"), newline="")


def _unpack(source: Path, copy: IO[bytes]) -> None:
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    if str(source) == "-":
        shutil.copyfileobj(sys.stdin.buffer, copy)
        return
    with source.open("rb") as file, _explained(source, "the file that its name says", Exception):
        kind = infer_compression(source.name)
        shutil.copyfileobj(
            _only_member(file) if kind == "zip" else compr[kind](file, mode="rb"), copy
        )


def _only_member(file: IO[bytes]) -> IO[bytes]:
    """Folders, and the hidden files that archivers add, are not tables."""
    archive = zipfile.ZipFile(file)
    files = (entry.filename for entry in archive.infolist() if not entry.is_dir())
    names = [name for name in files if not Path(name).name.startswith(".")]
    if len(names) != 1:
        raise ValueError(f"it must hold one table, and has {listed(names) or 'none'}; unpack it")
    return archive.open(names[0])


@contextmanager
def _explained(source: Path, kind: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(f"cannot read {source} as {kind}: {cause}") from None
