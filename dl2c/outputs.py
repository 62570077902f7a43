"""Writes files and folders. Only what dl2c itself wrote is ever replaced or deleted."""

import hashlib
import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

_RECORD = ".dl2c-outputs.json"
_HEAD_BYTES = 4096


def write_file(path: Path, content: bytes, mark: bytes) -> None:
    """Replaces a file only if it is empty, or if its start matches the pattern `mark`."""
    if path.exists() and not path.is_file():  # a directory, or a device such as /dev/null
        path.write_bytes(content)
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.write_bytes(content)
        if target.exists():
            with target.open("rb") as file:
                head = file.read(_HEAD_BYTES)
            if head and not re.match(mark, head):
                raise _in_the_way(path)
            _check_writable(path)
            shutil.copymode(target, draft)
        os.replace(draft, target)


def check_not_input(output: Path, inputs: Iterable[Path]) -> None:
    """Raises ValueError if writing `output` would replace one of the `inputs`."""
    for path in inputs:
        if output.is_file() and os.path.exists(path) and output.samefile(path):
            raise ValueError(f"the output would overwrite {path}, which this command reads")


class OutputFolder:
    """A folder that a command writes.

    It holds the files of one run. A hidden record lists them, with a hash of each.
    """

    def __init__(self, path: Path, inputs: Iterable[Path]) -> None:
        self.path, self._inputs = path, list(inputs)

    def check(self, names: Iterable[str]) -> None:
        """Raises unless the last run's files can go, and no other file has one of these names."""
        self.path.mkdir(parents=True, exist_ok=True)
        earlier = {name for name, _ in self._earlier()}
        for name in sorted({*earlier, *names}):
            path = self.path / name
            check_not_input(path, self._inputs)
            if name in earlier:
                _check_writable(path)
            elif os.path.lexists(path):
                raise _in_the_way(path)

    def write(self, files: Mapping[str, bytes | Path]) -> None:
        """Puts these files in place of the last run's. A path is that of a draft, which moves."""
        self.check(files)
        earlier = self._earlier()
        # Nothing goes until every new file is whole, and the record covers a run that is cut short.
        with tempfile.TemporaryDirectory(dir=self.path) as drafts:
            for name, content in files.items():
                if isinstance(content, Path):
                    shutil.move(content, Path(drafts, name))
                else:
                    Path(drafts, name).write_bytes(content)
            own = [(name, sha256_of(Path(drafts, name))) for name in files]
            self._record(earlier + own)
            for name, _ in earlier:
                (self.path / name).unlink()
            for name in files:
                os.replace(Path(drafts, name), self.path / name)
        self._record(own)

    def _record(self, entries: list[tuple[str, str]]) -> None:
        write_file(self.path / _RECORD, json.dumps(entries).encode(), rb"\[")

    def _earlier(self) -> list[tuple[str, str]]:
        """Returns the name and hash of each file that dl2c wrote here and nobody has changed."""
        record = self.path / _RECORD
        try:
            listed = {(name, digest) for name, digest in json.loads(record.read_bytes())}
        except FileNotFoundError:
            return []
        except (ValueError, TypeError):
            raise ValueError(f"{record} is damaged; choose another folder, or empty it") from None
        names = {name for name, _ in listed}
        paths = (x for x in self.path.iterdir() if x.name in names and not x.is_symlink())
        found = ((x.name, sha256_of(x)) for x in paths if x.is_file())
        return [entry for entry in found if entry in listed]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_writable(path: Path) -> None:
    """Refuses a read-only file, since renaming and deleting ignore its permissions."""
    if not path.stat().st_mode & stat.S_IWUSR:
        raise ValueError(f"{path} is read-only; choose another output")


def _in_the_way(path: Path) -> ValueError:
    return ValueError(
        f"{path} is not an earlier output of this kind, so dl2c will not replace it; "
        "move it away, or choose another output"
    )
