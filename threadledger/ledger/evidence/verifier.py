"""Verifies an evidence file against a public key, without a server or a store."""

import hashlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
import pyarrow as pa
from pydantic import BaseModel

from threadledger.common.timestamps import ns_to_datetime
from threadledger.errors import BadInput
from threadledger.ledger import merkle
from threadledger.ledger.deletion_records import DeletionIndex
from threadledger.ledger.evidence import format
from threadledger.ledger.signed_notes import PublicKey, Seal, resolve_successors
from threadledger.ledger.verification.violations import Violation, ViolationCollector, ViolationKind
from threadledger.records import arrays, leaf, packing
from threadledger.records.attested.exports import EvidenceExported
from threadledger.records.record import Kind, Record

_MAX_STATEMENT_BYTES = 2**20
_CHUNK_BYTES = 8 * 2**20
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError)


class EvidenceFileReport(BaseModel):
    """The tenant, thread, time and actor are set only if the file's statement is authentic."""

    intact: bool = False
    tenant: str | None = None
    thread_id: str | None = None
    made: datetime | None = None
    made_by: str | None = None
    records: int = 0
    erased_records: int = 0
    problems: list[Violation] = []
    problem_counts: dict[ViolationKind, int] = {}
    not_checked: list[str] = ["whether the file has every record of the thread: the server checked that at export"]


class _FatalViolationError(Exception):
    """A violation after which the rest of the file cannot be verified."""

    def __init__(self, kind: ViolationKind, message: str) -> None:
        self.violation = Violation(kind=kind, message=message)


def verify_evidence_file(path: Path, keys: Sequence[PublicKey]) -> EvidenceFileReport:
    report, violations = EvidenceFileReport(), ViolationCollector(None)
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise BadInput(f"{path} is not an evidence file: `threadledger evidence` writes a ZIP archive")
        try:
            with zipfile.ZipFile(file) as archive:
                statement = _verify_statement(archive, keys)
                report.tenant, report.made = statement.tenant, ns_to_datetime(statement.received)
                report.thread_id, report.made_by = statement.attributes["thread_id"], statement.attributes["actor"]
                _check_members(archive, statement.attributes["files"], violations)
                if not violations.counts:
                    _check_records(archive, report, violations)
        except _FatalViolationError as error:
            violations.add(error.violation)
        except _ARCHIVE_ERRORS:
            violations.add(Violation(kind="damaged", message="the archive is corrupt or truncated"))
        except format.FORMAT_ERRORS:
            violations.add(Violation(kind="damaged", message="the file is not in the evidence format"))
    report.intact, report.problems, report.problem_counts = not violations.counts, violations.listed, violations.counts
    return report


def _verify_statement(archive: zipfile.ZipFile, keys: Sequence[PublicKey]) -> Record:
    if format.STATEMENT not in archive.namelist():
        raise _FatalViolationError("removed", f"there is no {format.STATEMENT} at the top of the archive")
    with archive.open(format.STATEMENT) as member:
        statement = orjson.loads(member.read(_MAX_STATEMENT_BYTES))
    if statement["format"] != format.FORMAT:
        raise _FatalViolationError(
            "damaged", f"the file is not in the format {format.FORMAT!r}; a newer threadledger may read it"
        )
    seal = Seal.parse(statement["seal"])
    if not seal.note.is_signed_by(resolve_successors(keys, statement["handovers"])):
        raise _FatalViolationError("seal", "the file was not sealed with this key, nor with a successor of it")
    packed, paths = format.decode_lines([statement["record"]])
    if _mark_unproven(packed, paths, {seal.log_id: seal}).any():
        raise _FatalViolationError("changed", f"{format.STATEMENT} was changed")
    [record] = packing.unpack_batch(packed).to_records()
    if (record.kind, record.name) != (Kind.ATTESTED, EvidenceExported.NAME):
        raise _FatalViolationError(
            "changed", f"{format.STATEMENT} contains a record that is not the record of this export"
        )
    return record


def _check_members(archive: zipfile.ZipFile, digests: Mapping[str, str], violations: ViolationCollector) -> None:
    expected_names = {*digests, format.STATEMENT}
    for member in archive.infolist():
        name = member.filename
        if name not in expected_names:
            violations.add(Violation(kind="inserted", message=f"{name} was added to the archive"))
        elif name in digests:
            with archive.open(member) as member_file:
                if hashlib.file_digest(member_file, "sha256").hexdigest() != digests[name]:  # type: ignore[call-overload]
                    violations.add(Violation(kind="changed", message=f"{name} was changed"))
        expected_names.discard(name)
    for name in sorted(expected_names):
        violations.add(Violation(kind="removed", message=f"{name} was removed from the archive"))


def _check_records(archive: zipfile.ZipFile, report: EvidenceFileReport, violations: ViolationCollector) -> None:
    """Verify each record against the seal of its log. The statement only authenticates the bytes of the export."""
    seals = {}
    for entry in orjson.loads(archive.read(format.SEALS)):
        seal = Seal.parse(entry["note"])
        if not seal.note.is_signed_by([PublicKey.parse(entry["public_key"])]):
            raise _FatalViolationError("seal", f"the seal of log {seal.log_id} has no valid signature")
        seals[seal.log_id] = seal
    with archive.open(format.RECORDS) as member:
        attested_lines = [
            line for chunk in _read_line_chunks(member) for line in chunk if line["kind"] == Kind.ATTESTED
        ]
        deletions = DeletionIndex(
            packing.unpack_batch(format.decode_lines(attested_lines)[0]).to_records() if attested_lines else []
        )
        member.seek(0)
        for chunk in _read_line_chunks(member):
            packed, paths = format.decode_lines(chunk)
            violations.add_for_rows("changed", packed, _mark_unproven(packed, paths, seals), "is not what was sealed")
            violations.add_for_rows(
                "emptied", packed, deletions.mark_unauthorized(packed), "lost a part that no sealed erasure covers"
            )
            report.records += len(chunk)
            report.erased_records += sum(map(format.is_erased, chunk))


def _read_line_chunks(member: IO[bytes]) -> Iterator[list[Any]]:
    while lines := member.readlines(_CHUNK_BYTES):
        yield list(map(orjson.loads, lines))


def _mark_unproven(packed: pa.Table, paths: list[list[bytes]], seals: Mapping[str, Seal]) -> arrays.Array:
    leaves = arrays.fixed_binary_to_numpy(leaf.compute_leaf_hashes(packed)).tolist()
    rows = zip(map(seals.get, packed["log_id"].to_pylist()), packed["seq"].to_pylist(), leaves, paths, strict=True)
    return np.array(
        [
            not (seal and merkle.verify_inclusion(seal.root, seal.size, leaf_hash, seq, path))
            for seal, seq, leaf_hash, path in rows
        ]
    )
