"""JSON state files in the data directory, which a change to the database cannot affect."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from threadledger.common.atomic_file import write_atomically
from threadledger.errors import BadInput

LEDGER_DIRECTORY = "ledger"


class StateFile[Model: BaseModel]:
    """A pydantic model stored in a JSON file, which `save` replaces atomically."""

    def __init__(self, path: Path, model: type[Model]) -> None:
        self._path = path
        try:
            self.value = model.model_validate_json(path.read_bytes()) if path.exists() else model()
        except ValidationError as error:
            raise BadInput(f"{path} is corrupt. Replace it with a copy, or restore a backup.") from error

    def save(self) -> None:
        write_atomically(self._path, self.value.model_dump_json().encode())
