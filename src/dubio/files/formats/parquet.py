"""Parquet files, and folders of them."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from dubio.files.formats.grids import BATCH_BYTES, batch_rows
from dubio.files.formats.text import explained
from dubio.files.table import Table

if TYPE_CHECKING:
    from pyarrow.parquet import FileMetaData, ParquetFile

# A Parquet file or folder, one of its files, and some of that file's row groups.
Piece = tuple[Path, Path, list[int]]

PARQUET = (".parquet", ".pq")
_GAP_IN_FOLDER_NAME = "__HIVE_DEFAULT_PARTITION__"
_BUFFER, _OPEN_COLUMNS = 1 << 14, 128


def is_parquet(source: Path) -> bool:
    return source.is_dir() or source.suffix.lower() in PARQUET


def parquet_pieces(source: Path) -> list[Piece]:
    """The arguments of `read_piece`: each file's row groups, joined into runs of useful size."""
    import pyarrow.dataset

    pieces: list[Piece] = []
    with explained(source, "Parquet", pa.ArrowException):
        for part in sorted(pyarrow.dataset.dataset(source).get_fragments(), key=lambda f: f.path):
            n_rows = _rows_at_once(part.metadata)
            each = max(n_rows * part.num_row_groups // max(part.metadata.num_rows, 1), 1)
            groups = list(range(part.num_row_groups))
            starts = range(0, max(len(groups), 1), each)
            pieces += [(source, Path(part.path), groups[start : start + each]) for start in starts]
    if not pieces:
        raise ValueError(f"the folder {source} holds no Parquet files")
    return pieces


def read_piece(source: Path, path: Path, groups: list[int]) -> Iterator[Table]:
    import pyarrow.parquet

    # Folders named key=value stand for a column that their files leave out.
    folders = (part.partition("=") for part in path.relative_to(source).parts[:-1])
    keys = {key: _key_value(value) for key, found, value in folders if found}
    with (
        explained(path, "Parquet", pa.ArrowException),
        pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER, pre_buffer=False) as file,
    ):
        batches = _record_batches(file, groups)
        empty = [pa.RecordBatch.from_pylist([], file.schema_arrow)]
        for batch in batches if file.metadata.num_rows else empty:
            frame = batch.to_pandas(types_mapper=_exact_type, ignore_metadata=True)
            unnamed = frame.columns[frame.columns.str.fullmatch(r"__index_level_\d+__")]
            counters = [name for name in unnamed if frame[name].dtype.kind == "i"]
            yield Table(frame.drop(columns=counters).assign(**keys))


def _record_batches(file: "ParquetFile", groups: list[int]) -> Iterator[pa.RecordBatch]:
    """Each column that is open holds megabytes, so a wide file is read a few columns at a time."""
    n_rows, names = _rows_at_once(file.metadata), file.schema_arrow.names
    is_long = sum(file.metadata.row_group(group).num_rows for group in groups) > n_rows
    if len(names) <= _OPEN_COLUMNS or not is_long:
        yield from file.iter_batches(n_rows, groups)
        return
    with ExitStack() as stack:
        streams = []
        for start in range(0, len(names), _OPEN_COLUMNS):
            some = names[start : start + _OPEN_COLUMNS]
            spill = stack.enter_context(TemporaryFile())
            with pa.ipc.new_stream(spill, pa.schema(map(file.schema_arrow.field, some))) as writer:
                for batch in file.iter_batches(n_rows, groups, some):
                    writer.write(batch)
            spill.seek(0)
            streams.append(pa.ipc.open_stream(spill))
        for parts in zip(*streams, strict=True):
            yield pa.record_batch([column for part in parts for column in part.columns], names)


def _rows_at_once(metadata: "FileMetaData") -> int:
    n_bytes = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    by_size = BATCH_BYTES * metadata.num_rows // max(n_bytes, 1)
    return max(min(batch_rows(metadata.num_columns), by_size), 1)


def _key_value(text: str) -> str:
    return "" if text == _GAP_IN_FOLDER_NAME else unquote(text)


def _exact_type(kind: pa.DataType) -> pd.ArrowDtype | None:
    """Arrow's own types keep whole numbers whole beside a gap."""
    usual = (
        pa.types.is_dictionary(kind) or pa.types.is_timestamp(kind) or pa.types.is_duration(kind)
    )
    return None if usual else pd.ArrowDtype(kind)


def write_parquet(draft: Path, frames: Iterable[pd.DataFrame]) -> None:
    import pyarrow.parquet

    tables = (pa.Table.from_pandas(_one_type_each(f), preserve_index=False) for f in frames)
    first = next(tables).replace_schema_metadata()
    schema = pa.schema([field.with_type(_with_room(field.type)) for field in first.schema])
    with pyarrow.parquet.ParquetWriter(draft, schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table.cast(schema))


def _with_room(kind: pa.DataType) -> pa.DataType:
    """A later batch may have more categories than the first one's codes can count."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    return kind


def _one_type_each(frame: pd.DataFrame) -> pd.DataFrame:
    """A workbook's column can mix numbers and text, which Parquet's cannot."""
    loose = {name: own.replace("", None) for name, own in frame.items() if own.dtype == object}
    for name, values in loose.items():
        if pd.api.types.infer_dtype(values) in ("mixed", "mixed-integer", "empty"):
            loose[name] = values.astype("string")
    return frame.assign(**loose)
