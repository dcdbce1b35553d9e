"""Streams a consistent copy of a running store as a ZIP file.

Logs are append-only, so a copy of each log up to a seal is consistent under concurrent ingest. A deletion preempts it.
"""

import contextlib
import logging
import socket
import threading
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from threadledger.common.settings import DIGEST_KEY_FILE, SET_ASIDE_DIRECTORY
from threadledger.common.timestamps import ns_to_datetime
from threadledger.errors import ThreadledgerError
from threadledger.ledger.backup import format
from threadledger.ledger.backup.format import BackupManifest
from threadledger.ledger.sealer import OtherLogs, Sealer
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.ingest_config import IngestConfig
from threadledger.pipeline.maintenance_lock import MaintenanceLock, Reader
from threadledger.pipeline.pipeline import Pipeline
from threadledger.records.attested.base import Actor
from threadledger.records.attested.exports import BackupTaken
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import backup, records
from threadledger.storage.schema.migrator import list_applied_migrations

log = logging.getLogger(__name__)

_SEAL_WAIT_TIMEOUT_SECONDS = 5  # for other receivers to seal their stored records
_SEAL_POLL_INTERVAL_SECONDS = 0.2
_SEND_TIMEOUT_SECONDS = 120
_CHUNK_BYTES = 2**20
_IPC_OPTIONS = pa.ipc.IpcWriteOptions(compression="zstd")


@dataclass(frozen=True, kw_only=True)
class _Snapshot:
    """The contents of one backup."""

    time_ns: int
    public_key: str
    files: dict[str, bytes]
    """The content of each file, by its path relative to the data directory."""
    end_seqs: dict[str, int]
    sealed_sizes: dict[str, int]


class BackupWriter:
    def __init__(
        self,
        *,
        client: ClickHouseClient,
        pipeline: Pipeline,
        audit_log: AuditLog,
        ingest_config: IngestConfig,
        sealer: Sealer,
        maintenance_lock: MaintenanceLock,
        erase_late_records: Callable[[], object],
        data_directory: Path,
        digest_key: bytes,
        has_external_seal_key: bool,
        seal_copy_destinations: Sequence[str],
    ) -> None:
        """`erase_late_records` also completes pending deletions. It is called under `maintenance_lock`."""
        self._client, self._pipeline, self._audit_log, self._ingest_config = client, pipeline, audit_log, ingest_config
        self._sealer, self._maintenance_lock, self._erase_late_records = sealer, maintenance_lock, erase_late_records
        self._data_directory, self._digest_key = data_directory, digest_key
        self._has_external_seal_key, self._seal_copy_destinations = has_external_seal_key, seal_copy_destinations

    def stream_backup(self, actor: Actor, *, include_seal_key: bool) -> Iterator[bytes]:
        """Return the chunks of the archive. A key that `--seal-key` names is never included.

        A thread writes the archive to a socket, whose timeout aborts the backup if the client stalls or disconnects.
        """
        self._pipeline.require_coordinator()
        with contextlib.ExitStack() as resources:
            self._pipeline.drain()
            reader = resources.enter_context(self._maintenance_lock.register_reader(self._erase_late_records))
            snapshot = self._take_snapshot(actor, include_seal_key and not self._has_external_seal_key)
            read_socket, write_socket = socket.socketpair()
            resources.enter_context(write_socket).settimeout(_SEND_TIMEOUT_SECONDS)
            arguments = (snapshot, reader, write_socket, resources.pop_all())
            threading.Thread(target=self._send_archive, args=arguments, name="backup", daemon=True).start()
        return _read_chunks(read_socket)

    def _take_snapshot(self, actor: Actor, include_seal_key: bool) -> _Snapshot:
        directory, local_log_id = self._data_directory, self._pipeline.log_id
        files = {path: (directory / path).read_bytes() for path in format.COPIED_PATHS if (directory / path).exists()}
        files[DIGEST_KEY_FILE] = self._digest_key + b"\n"
        if include_seal_key:
            files[format.SEAL_KEY_PATH] = self._sealer.keyring.key_file.read_bytes()
        backup_record = self._audit_log.append(BackupTaken(**actor, with_seal_key=include_seal_key))
        self._pipeline.flush()
        stored_sizes = records.read_end_offsets(self._client, self._pipeline.end_offsets)
        local_seal, logs = self._sealer.seal(), self._wait_for_seals(stored_sizes)
        logs.latest[local_log_id] = local_seal
        sealed_sizes = {log_id: row.size for log_id, row in logs.latest.items()}
        # Another receiver's unsealed records were acknowledged too. Its log stays open, so they are no violation.
        end_seqs = {
            log_id: max(stored_sizes.get(log_id, 0), sealed_sizes.get(log_id, 0))
            for log_id in stored_sizes | sealed_sizes
        }
        end_seqs[local_log_id] = local_seal.size
        logs.closed |= {log_id for log_id, size in sealed_sizes.items() if size == end_seqs[log_id]}
        files[format.OTHER_LOGS_PATH] = logs.model_dump_json().encode()
        return _Snapshot(
            time_ns=backup_record.stored.received,
            public_key=str(self._sealer.keyring.public_key),
            files=files,
            end_seqs=end_seqs,
            sealed_sizes=sealed_sizes,
        )

    def _wait_for_seals(self, stored_sizes: Mapping[str, int]) -> OtherLogs:
        deadline = time.monotonic() + _SEAL_WAIT_TIMEOUT_SECONDS
        while True:
            self._sealer.refresh_other_logs()
            logs = self._sealer.other_logs
            is_sealed = all(row.size >= stored_sizes.get(row.log_id, 0) for row in logs.latest.values())
            if is_sealed or time.monotonic() > deadline:
                return logs
            time.sleep(_SEAL_POLL_INTERVAL_SECONDS)

    def _send_archive(
        self, snapshot: _Snapshot, reader: Reader, write_socket: socket.socket, resources: contextlib.ExitStack
    ) -> None:
        try:
            with resources, write_socket.makefile("wb") as file, zipfile.ZipFile(file, "w") as archive:
                try:
                    self._write_files(archive, snapshot)
                    record_count = self._write_tables(archive, snapshot, reader)
                    reader.raise_if_preempted()
                    self._write_manifest(archive, snapshot, record_count)
                except ThreadledgerError as error:  # the response has started, so the error goes into the archive
                    archive.writestr(format.FAILURE_MEMBER, str(error))
        except OSError as error:
            log.warning("a backup was aborted: %s", error)

    def _write_files(self, archive: zipfile.ZipFile, snapshot: _Snapshot) -> None:
        for name, content in snapshot.files.items():
            archive.writestr(format.FILES_PREFIX + name, content)
        for path in sorted((self._data_directory / SET_ASIDE_DIRECTORY).glob("*.spool")):
            with contextlib.suppress(FileNotFoundError):  # erased or expired since it was listed
                archive.write(path, f"{format.FILES_PREFIX}{SET_ASIDE_DIRECTORY}/{path.name}")

    def _write_tables(self, archive: zipfile.ZipFile, snapshot: _Snapshot, reader: Reader) -> int:
        """Return the number of records that were written."""
        record_count = 0
        for log_id, end_seq in snapshot.end_seqs.items():
            sealed_size = snapshot.sealed_sizes.get(log_id, end_seq)
            for table, rows in backup.iter_log_tables(self._client, log_id, end_seq, sealed_size):
                reader.raise_if_preempted()
                record_count += rows.num_rows if table == "records" else 0
                name = f"{format.TABLES_PREFIX}{table}/{len(archive.filelist):08}.arrows"
                with (
                    archive.open(name, "w") as member,
                    pa.ipc.new_stream(member, rows.schema, options=_IPC_OPTIONS) as stream,
                ):
                    stream.write_table(rows)
        return record_count

    def _write_manifest(self, archive: zipfile.ZipFile, snapshot: _Snapshot, record_count: int) -> None:
        mapping = self._ingest_config.mapping
        manifest = BackupManifest(
            format=format.FORMAT_VERSION,
            taken=ns_to_datetime(snapshot.time_ns),
            records=record_count,
            logs=snapshot.end_seqs,
            public_key=snapshot.public_key,
            has_seal_key=format.SEAL_KEY_PATH in snapshot.files,
            migrations=sorted(list_applied_migrations(self._client)),
            thread_attribute=list(mapping.thread_attributes),
            user_attribute=list(mapping.user_attributes),
            members=archive.namelist(),
            data_directory=str(self._data_directory.resolve()),
            seal_copies=list(self._seal_copy_destinations),
        )
        archive.writestr(format.MANIFEST_MEMBER, manifest.model_dump_json(indent=2))


def _read_chunks(read_socket: socket.socket) -> Iterator[bytes]:
    with read_socket:
        while chunk := read_socket.recv(_CHUNK_BYTES):
            yield chunk
