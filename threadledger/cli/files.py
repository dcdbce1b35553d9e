"""Files that commands write."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from threadledger.errors import BadInput


def validate_output_path(path: Path, force: bool) -> None:
    if path.is_file() and not force:
        raise BadInput(f"{path} exists; choose another name, or replace it with --force")
    if path.is_dir() or not path.parent.is_dir():
        raise BadInput(f"{path} must name a file in an existing directory")


@contextlib.contextmanager
def open_output(path: Path, compress: bool = False) -> Iterator[IO[bytes]]:
    """Open `path` for an atomic write that only its owner can read. With `compress`, its suffix selects the codec."""
    from threadledger.receiver import file_reader

    if str(path) == "-" or (path.exists() and not path.is_file()):
        with contextlib.nullcontext(sys.stdout.buffer) if str(path) == "-" else path.open("wb") as stream:
            yield stream
        return
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as directory:
        temp_path = Path(directory, path.name)
        temp_path.touch(0o600)
        with file_reader.open_output_file(temp_path) if compress else temp_path.open("wb") as file:
            yield file
        temp_path.replace(path)
