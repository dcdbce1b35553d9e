"""The persistent progress of the deletion executor and the sweeper."""

from pathlib import Path

from pydantic import BaseModel

from threadledger.common.state_file import LEDGER_DIRECTORY, StateFile


class ErasureProgress(BaseModel):
    unfinished_from: int | None = None
    """Deletion records from this sequence number on may not be applied yet. 0 means those of all logs."""
    swept: dict[str, int] = {}
    """By log id, the sequence number up to which no record needs to be erased."""


def open_progress_file(data_directory: Path, log_id: str) -> tuple[StateFile[ErasureProgress], bool]:
    """Return the state file of `log_id`, and whether it is new."""
    path = data_directory / LEDGER_DIRECTORY / f"erasing-{log_id}.json"
    progress = StateFile(path, ErasureProgress)
    if progress.value.unfinished_from is not None:  # a crash may have come between two records of one request
        progress.value.swept = {}
    return progress, not path.exists()
