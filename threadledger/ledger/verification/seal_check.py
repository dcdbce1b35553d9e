"""Finds the latest trusted seal of each log, and compares the stored seals with copies from outside the database."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

from threadledger.ledger import tree_reader
from threadledger.ledger.seal_replication import SealCopyError, read_seal_copies
from threadledger.ledger.sealer import Sealer
from threadledger.ledger.signed_notes import PublicKey, Seal
from threadledger.ledger.verification.violations import ViolationCollector, format_seq_range
from threadledger.pipeline.pipeline import Pipeline
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import seals

_COPIES_PER_QUERY = 5000


class SealCheck:
    """`keys` are trusted in addition to the store's keys. `is_partial` is set for a thread or a period."""

    def __init__(
        self,
        client: ClickHouseClient,
        pipeline: Pipeline,
        sealer: Sealer,
        keys: Sequence[PublicKey],
        violations: ViolationCollector,
        *,
        is_partial: bool,
    ) -> None:
        self._client, self._pipeline, self._sealer = client, pipeline, sealer
        self._keys, self._violations, self._is_partial = keys, violations, is_partial
        self.trusted_seals: dict[str, Seal] = {}
        """The latest trusted seal of each log."""
        self.missing_log_ids: set[str] = set()
        self.copy_read_errors: list[str] = []
        self.unsealed_count = 0
        self.copy_count = 0
        """The number of compared seals, not counting those from the data directory."""

    def load_trusted_seals(self) -> None:
        """Fill `trusted_seals`, and check the rows that lie beyond each of them."""
        local_log_id = self._pipeline.log_id
        with self._pipeline.pause_flushing():
            self._pipeline.flush()
            self.trusted_seals[local_log_id] = local_seal = Seal.parse(self._sealer.seal().note)
            self.unsealed_count = self._sealer.unsealed_count
            self._check_unsealed_rows(local_seal, is_closed=True)
        self._sealer.refresh_other_logs()
        closed_log_ids = self._sealer.other_logs.closed
        for log_id in seals.list_log_ids(self._client):
            if log_id == local_log_id:
                continue
            if row := self._sealer.find_latest_seal(log_id, self._keys):
                self.trusted_seals[log_id] = seal = Seal.parse(row.note)
                self._check_unsealed_rows(seal, is_closed=log_id in closed_log_ids)
            else:
                message = "no receiver of this store sealed it. If a lost data directory did, pass --earlier-key"
                self._violations.add_for_log("inserted", log_id, message)

    def get_sealed_size(self, log_id: str) -> int:
        return self.trusted_seals[log_id].size if log_id in self.trusted_seals else 0

    def compare_server_copies(self, destinations: Iterable[str]) -> None:
        """Compare the seals in the data directory and in the seal copies at `destinations`."""
        rows = [*filter(None, [self._sealer.published_seal]), *self._sealer.other_logs.latest.values()]
        self._compare_copies([row.note for row in rows], "in the data directory")
        self._compare_copies(self._count_copies(self._read_destinations(destinations)), "in an external copy")

    def compare_caller_copies(self, notes: Iterable[str]) -> list[Seal]:
        """Return the seals among `notes` for which a conflict with the store was found."""
        return self._compare_copies(self._count_copies(notes), "in the request")

    def _check_unsealed_rows(self, seal: Seal, *, is_closed: bool) -> None:
        """Report rows beyond `seal`. Only the open log of another receiver may have unsealed records."""
        log_id, violations = seal.log_id, self._violations
        later_rows = seals.list_seals_between(self._client, log_id, seal.size + 1, 2**64 - 1)
        if any(is_closed or not self._sealer.parse_trusted_seal(row, self._keys) for row in later_rows):
            violations.add_for_log("seal", log_id, f"there are seals past size {seal.size} that it never signed")
        counts = seals.count_unsealed_rows(self._client, log_id, seal.size)
        if counts.orphan_hashes:
            violations.add_for_log("tree", log_id, "there are stored hashes over records that do not exist")
        if row_count := counts.records + counts.absent_leaves:
            if is_closed:
                message = f"rows were added past its last record: {row_count}, from number {seal.size} on"
                violations.add_for_log("inserted", log_id, message, seal.size)
            else:
                self.unsealed_count += row_count

    def _read_destinations(self, destinations: Iterable[str]) -> Iterator[str]:
        for destination in destinations:
            try:
                yield from read_seal_copies(destination)
            except SealCopyError as error:
                self.copy_read_errors.append(str(error))

    def _count_copies(self, notes: Iterable[str]) -> Iterator[str]:
        for note in notes:
            self.copy_count += 1
            yield note

    def _compare_copies(self, notes: Iterable[str], origin: str) -> list[Seal]:
        """Require that the store has each seal in `notes`. Return at most one conflicting seal for each log."""
        conflicts: dict[str, Seal] = {}
        latest_copies: dict[str, Seal] = {}
        for batch in batched(notes, _COPIES_PER_QUERY, strict=False):
            copies_by_log = defaultdict(list)
            for copy in map(Seal.parse, batch):
                copies_by_log[copy.log_id].append(copy)
            for log_id, copies in copies_by_log.items():
                if log_id not in conflicts and (missing_copies := self._find_missing_copies(log_id, copies)):
                    conflicts[log_id] = missing_copies[-1]
                    self._report_conflict(missing_copies[-1], origin)
                if earlier_copies := [copy for copy in copies if copy.size < self.get_sealed_size(log_id)]:
                    candidates = [*earlier_copies, latest_copies.get(log_id, earlier_copies[0])]
                    latest_copies[log_id] = max(candidates, key=lambda copy: copy.size)
        # A full verification recomputes every stored seal. A partial one needs a consistency proof instead.
        if self._is_partial:
            for log_id in latest_copies.keys() - conflicts.keys():
                copy = latest_copies[log_id]
                if not tree_reader.is_prefix(self._client, copy.size, copy.root, self.trusted_seals[log_id]):
                    conflicts[log_id] = copy
                    self._report_conflict(copy, origin)
        return list(conflicts.values())

    def _find_missing_copies(self, log_id: str, copies: list[Seal]) -> list[Seal]:
        rows = seals.list_seals_by_size(self._client, log_id, {copy.size for copy in copies})
        stored_texts = {row.note.partition("\n\n")[0] + "\n" for row in rows}
        return [copy for copy in copies if copy.note.text not in stored_texts]

    def _report_conflict(self, copy: Seal, origin: str) -> None:
        log_id, size, violations = copy.log_id, copy.size, self._violations
        trusted_seal = self.trusted_seals.get(log_id)
        if not trusted_seal or (size and self._is_log_empty(log_id)):
            if log_id not in self.missing_log_ids:
                message = f"it is missing, but a seal {origin} covers {size} of its records"
                violations.add_for_log("vanished", log_id, message)
            self.missing_log_ids.add(log_id)
        elif size > trusted_seal.size:
            message = f"it was rolled back: a seal {origin} also covers {format_seq_range(trusted_seal.size, size - 1)}"
            violations.add_for_log("cut_off", log_id, message, trusted_seal.size, size - 1)
        elif tree_reader.is_prefix(self._client, size, copy.root, trusted_seal):
            violations.add_for_log("seal", log_id, f"the seal at size {size} was changed or removed")
        else:
            message = f"its first {size} records do not match a seal {origin}: it was rewritten or rolled back"
            violations.add_for_log("rewritten", log_id, message, 0, size - 1)

    def _is_log_empty(self, log_id: str) -> bool:
        counts = seals.count_unsealed_rows(self._client, log_id, 0)
        return not counts.records and not counts.absent_leaves
