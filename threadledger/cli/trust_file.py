"""The key and seals that `verify` last saw of a store, kept in the user's state directory."""

import contextlib
import hashlib
import os
from collections.abc import Iterator

import filelock
import platformdirs
from pydantic import BaseModel, ValidationError

from threadledger.common.atomic_file import write_atomically
from threadledger.errors import BadInput
from threadledger.ledger.verification.trust import TrustedState


class _Entry(BaseModel):
    location: str
    state: TrustedState


class TrustFile:
    """`location` is the URL or data directory that the user named. An id that the store reports could be replaced."""

    def __init__(self, location: str) -> None:
        self._location = location
        name = hashlib.sha256(location.encode()).hexdigest()[:32]
        self.path = platformdirs.user_state_path("threadledger") / "stores" / f"{name}.json"

    def read(self) -> TrustedState | None:
        """ReturnNone on first use."""
        try:
            return _Entry.model_validate_json(self.path.read_bytes()).state
        except FileNotFoundError, NotADirectoryError:
            return None
        except (OSError, ValidationError) as error:
            cause = error.strerror if isinstance(error, OSError) else "invalid content"
            raise BadInput(
                f"cannot read the trusted key and seals of {self._location} from {self.path}: {cause}."
                " Restore that file, or replace it with --trust-current"
            ) from None

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Serializes read-check-write sequences. In an unwritable directory it does nothing, and `write` raises."""
        with contextlib.ExitStack() as exits:
            with contextlib.suppress(OSError):
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                exits.enter_context(filelock.FileLock(self.path.with_suffix(".lock")))
            yield

    @contextlib.contextmanager
    def discard_if_created(self) -> Iterator[None]:
        """For a temporary store, whose key and seals would make the next store at its location fail `verify`."""
        had_entry = os.path.lexists(self.path)
        try:
            yield
        finally:
            if not had_entry:
                with contextlib.suppress(OSError):
                    self.path.unlink()

    def write(self, state: TrustedState) -> None:
        write_atomically(self.path, _Entry(location=self._location, state=state).model_dump_json(indent=2).encode())
