"""Reads a file that may be gzipped, up to a limit."""

import gzip
import zlib
from pathlib import Path


def read_bytes(path: Path, limit: int) -> bytes:
    """Returns the file's content, unpacked if its name ends in `.gz`.

    Raises ValueError for a damaged archive, or for more than `limit` bytes of content.
    """
    if path.suffix.lower() != ".gz":
        with path.open("rb") as file:
            content = file.read(limit + 1)
        size = len(content)
    else:
        try:
            with gzip.open(path) as archive:
                size = archive.seek(limit + 1)  # it unpacks that far, and keeps nothing
                archive.rewind()
                content = archive.read(size + 1) if size <= limit else b""
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"the file is not a whole gzip archive: {error}") from None
    if size > limit:
        raise ValueError(f"the file holds more than {limit:,} bytes")
    return content
