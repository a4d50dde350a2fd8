"""A file's lines, uncompressed and decoded as they are needed."""

import codecs
import io
import sys
import zipfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from dubio._base.checks import listed

MAX_LINE = 20_000_000
_BLOCK = 1 << 20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def lines_of(blocks: Iterator[str], source: Path) -> Iterator[str]:
    """With their line ends. One that never ends is refused before it can fill the memory."""
    unfinished = ""
    for block in filter(None, blocks):
        *lines, unfinished = io.StringIO(unfinished + block, newline="").readlines()
        yield from lines
        if len(unfinished) > MAX_LINE:
            raise ValueError(f"{source} has a line of over {MAX_LINE:,} characters, the limit")
    if unfinished:
        yield unfinished


def decoded_blocks(source: Path) -> Generator[str, None, None]:
    """The first block that is not ASCII tells the encoding. "-" is standard input."""
    decoder = None
    for block in _unpacked_blocks(source):
        if decoder is None and (not block.isascii() or b"\0" in block):
            decoder = codecs.getincrementaldecoder(_encoding(block, source))()
        with explained(source, "text", UnicodeError):
            text = block.decode() if decoder is None else decoder.decode(block, final=not block)
        yield text


def _encoding(block: bytes, source: Path) -> str:
    from charset_normalizer import from_bytes

    sample = block[:4096] if b"\0" in block else block
    matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=9)
    # Valid UTF-8 is hardly ever chance, however odd its text looks to the library.
    match = min(matches, key=lambda own: _ENCODINGS.index(own.encoding), default=None)
    if match is None or "\0" in str(match):
        raise ValueError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252")
    return match.encoding.replace("utf_8", "utf_8_sig")


def _unpacked_blocks(source: Path) -> Iterator[bytes]:
    """The last block is empty."""
    with _opened(source) as file, explained(source, "the file that its name says", Exception):
        while block := file.read(_BLOCK):
            # The encoding shows only in whole characters, and an ASCII byte ends one.
            while not block[-1:].isascii() and len(block) < _BLOCK + 64 and (last := file.read(1)):
                block += last
            yield block
    yield b""


@contextmanager
def _opened(source: Path) -> Iterator[IO[bytes]]:
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    if str(source) == "-":
        yield sys.stdin.buffer
        return
    kind = infer_compression(source.name)
    with source.open("rb") as file:
        with explained(source, "the file that its name says", Exception):
            unpacked = _only_member(file) if kind == "zip" else compr[kind](file, mode="rb")
        yield unpacked


def _only_member(file: IO[bytes]) -> IO[bytes]:
    """Folders, and the hidden files that archivers add, are not tables."""
    archive = zipfile.ZipFile(file)
    files = (entry.filename for entry in archive.infolist() if not entry.is_dir())
    names = [name for name in files if not Path(name).name.startswith(".")]
    if len(names) != 1:
        raise ValueError(f"it must hold one table, and has {listed(names) or 'none'}; unpack it")
    return archive.open(names[0])


@contextmanager
def explained(source: Path, kind: str, *errors: type[Exception]) -> Iterator[None]:
    """A library's error as one that names the file."""
    try:
        yield
    except errors as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(f"cannot read {source} as {kind}: {cause}") from None
