"""Locks a data directory for exclusive use by this process."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from threadledger.common.settings import ADDRESS_FILE, LOCK_FILE, RESTORING_FILE
from threadledger.errors import BadInput, ConflictError


@contextlib.contextmanager
def lock_data_directory(directory: Path, is_restoring: bool = False) -> Iterator[None]:
    """Lock `directory`, and make it the parent of the process's temporary files until the block exits."""
    with contextlib.ExitStack() as exit_stack:
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            exit_stack.enter_context(filelock.FileLock(directory / LOCK_FILE, timeout=0, thread_local=False))
        except filelock.Timeout:
            raise ConflictError(
                f"{directory} is in use by another threadledger; stop that one, or choose another --data-dir"
            ) from None
        except OSError as error:
            raise BadInput(f"{directory} cannot be used as the data directory: {error.strerror}") from None
        if (directory / RESTORING_FILE).exists() and not is_restoring:
            raise ConflictError(f"a restore into {directory} did not finish; run `threadledger restore` again")
        (directory / ADDRESS_FILE).unlink(missing_ok=True)
        # Inserts use temporary files. Those that a crash leaves must not outlive an erasure.
        shutil.rmtree(temp_directory := directory / "tmp", ignore_errors=True)
        temp_directory.mkdir()
        exit_stack.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
        tempfile.tempdir = str(temp_directory.resolve())
        yield
