"""Rehashes a range of one log from its stored records, and compares the result with the stored tree and the seals."""

from collections import defaultdict, deque
from collections.abc import Callable
from itertools import zip_longest

import numpy as np
import pyarrow.compute as pc

from threadledger.ledger import merkle, tree_reader
from threadledger.ledger.deletion_records import WHOLE_RECORD, DeletionIndex, Ranges, merge_ranges, to_ranges
from threadledger.ledger.merkle import HASH_SIZE, TILE_HEIGHT, TILE_WIDTH, Frontier, HashRun
from threadledger.ledger.signed_notes import Seal
from threadledger.ledger.verification.violations import ViolationCollector, ViolationKind, format_seq_range
from threadledger.records.arrays import Array
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import records, seals
from threadledger.storage.queries.seals import SealRow

_WINDOW_RECORDS = TILE_WIDTH**2


class LogCheck:
    """`trusted_seal` is the log's latest trusted seal. Memory is bounded by one window of records."""

    def __init__(
        self,
        client: ClickHouseClient,
        trusted_seal: Seal,
        parse_trusted_seal: Callable[[SealRow], Seal | None],
        deletions: DeletionIndex,
        violations: ViolationCollector,
    ) -> None:
        self._client = client
        self._trusted_seal, self._log_id = trusted_seal, trusted_seal.log_id
        self._parse_trusted_seal, self._deletions, self._violations = parse_trusted_seal, deletions, violations
        self.record_count = self.seal_count = 0
        self._frontier = Frontier()
        self._missing_ranges: Ranges = []
        self._last_seal: SealRow | None = None
        self._verified_size = 0  # the records below this size match their seals
        self._is_root_invalid = False  # set by a reported violation that corrupts `_frontier`

    def check_range(self, first_seq: int, end_seq: int) -> None:
        first_seq = first_seq // TILE_WIDTH * TILE_WIDTH
        end_seq = min(-(-end_seq // TILE_WIDTH) * TILE_WIDTH, self._trusted_seal.size)
        try:
            self._frontier = tree_reader.open_tree(self._client, self._log_id).load_frontier(first_seq)
        except merkle.MissingHashesError as error:
            self._violations.add_for_log("tree", self._log_id, str(error))
            return
        self._verified_size = first_seq
        if not first_seq:
            self._check_seal_rows(seals.list_seals_between(self._client, self._log_id, 0, 0), is_log_start=True)
        for window_start in range(first_seq // _WINDOW_RECORDS * _WINDOW_RECORDS, end_seq, _WINDOW_RECORDS):
            self._check_window(max(window_start, first_seq), min(window_start + _WINDOW_RECORDS, end_seq))
        for gap_start, gap_end in self._missing_ranges:
            kind: ViolationKind = "cut_off" if gap_end == self._trusted_seal.size else "removed"
            description = "truncated from the end" if kind == "cut_off" else kind
            self._violations.add_for_log(
                kind, self._log_id, f"{format_seq_range(gap_start, gap_end - 1)} {description}", gap_start, gap_end - 1
            )
        if not self._is_root_invalid and not self._is_sealed_prefix(end_seq, self._frontier.root):
            self._report_mismatch(self._verified_size if end_seq == self._trusted_seal.size else first_seq, end_seq)

    def _check_window(self, first_seq: int, end_seq: int) -> None:
        leaves, is_valid = self._load_leaves(first_seq, end_seq)
        pending_seals = deque(
            self._check_seal_rows(seals.list_seals_between(self._client, self._log_id, first_seq + 1, end_seq))
        )
        stored_hashes: defaultdict[tuple[int, int], list[bytes]] = defaultdict(list)
        hash_rows = seals.list_subtree_hashes(self._client, self._log_id, first_seq, end_seq)
        for level, position, node_hash in hash_rows.iter_rows():
            stored_hashes[level, position].append(node_hash)
        tile_roots = merkle.compute_tile_roots(leaves.tobytes())
        for tile_start, root in zip_longest(range(first_seq, end_seq, TILE_WIDTH), tile_roots):
            tile = slice(tile_start - first_seq, tile_start - first_seq + TILE_WIDTH)
            tile_seals = []
            while pending_seals and pending_seals[0].size <= tile_start + TILE_WIDTH:
                tile_seals.append(pending_seals.popleft())
            stored_roots = stored_hashes[1, tile_start >> TILE_HEIGHT]
            if is_valid[tile].all() and not tile_seals and stored_roots == [root]:
                new_runs = self._frontier.extend(root, level=1)
            else:
                new_runs = self._append_tile(
                    leaves[tile].tobytes(), bool(is_valid[tile].all()), tile_seals, stored_roots
                )
            for level, position, node_hash in new_runs:
                self._check_stored_hash(level, position, node_hash, stored_hashes[level, position])

    def _check_stored_hash(self, level: int, position: int, expected: bytes, stored: list[bytes]) -> None:
        """While the frontier is corrupt, `expected` may be wrong, so only require exactly one stored hash."""
        if stored != [expected] and (not self._is_root_invalid or len(stored) != 1):
            leaf_count = TILE_WIDTH**level
            first_seq, last_seq = position * leaf_count, (position + 1) * leaf_count - 1
            message = f"the stored hash over {format_seq_range(first_seq, last_seq)} is wrong or missing"
            self._violations.add_for_log("tree", self._log_id, message, first_seq, last_seq)

    def _load_leaves(self, first_seq: int, end_seq: int) -> tuple[Array, Array]:
        """Return the leaf hash of each seq in the range, and a mask of those without a violation."""
        leaves = np.zeros(end_seq - first_seq, f"V{HASH_SIZE}")
        is_valid, row_counts = np.zeros(end_seq - first_seq, bool), np.zeros(end_seq - first_seq, np.int64)
        for packed in records.iter_packed_range(self._client, self._log_id, first_seq, end_seq):
            computed_leaves, is_unchanged = self._violations.check_rows(packed, self._deletions)
            indexes = (packed["seq"].to_numpy() - np.uint64(first_seq)).astype(np.int64)
            leaves[indexes], is_valid[indexes] = computed_leaves, is_unchanged
            row_counts += np.bincount(indexes, minlength=len(row_counts))
            self._violations.add_for_rows("inserted", packed, row_counts[indexes] > 1, "is stored more than once")
            tenant = self._violations.tenant
            self.record_count += (
                len(indexes) if tenant is None else pc.sum(pc.equal(packed["tenant"], tenant)).as_py() or 0
            )

        absent_leaves = seals.list_absent_leaves(self._client, self._log_id, first_seq, end_seq)
        seqs = absent_leaves["seq"].to_numpy()
        indexes = (seqs - np.uint64(first_seq)).astype(np.int64)
        hashes = np.array(absent_leaves["leaf"].to_list(), leaves.dtype)
        is_authorized = self._deletions.mark_listed(WHOLE_RECORD, self._log_id, seqs)
        is_duplicate = np.bincount(indexes, minlength=len(row_counts))[indexes] > 1
        is_unexpected = is_duplicate | ((row_counts[indexes] > 0) & ~(is_authorized & (leaves[indexes] == hashes)))
        for range_start, range_end in to_ranges(seqs[is_unexpected]):
            message = f"an unexpected leaf hash is stored for {format_seq_range(range_start, range_end - 1)}"
            self._violations.add_for_log("inserted", self._log_id, message, range_start, range_end - 1)
        is_expired = is_authorized & (row_counts[indexes] == 0)
        expired_indexes = indexes[is_expired]
        leaves[expired_indexes], is_valid[expired_indexes], row_counts[expired_indexes] = hashes[is_expired], True, 1

        gaps = merge_ranges([*self._missing_ranges, *to_ranges(np.flatnonzero(row_counts == 0) + first_seq)])
        capacity = self._violations.get_remaining_capacity("removed")
        self._missing_ranges = gaps[:capacity] + gaps[capacity:][-1:]
        return leaves, is_valid & (row_counts == 1)

    def _check_seal_rows(self, rows: list[SealRow], is_log_start: bool = False) -> list[Seal]:
        """Return the authentic seals among `rows`, whose numbers must be consecutive."""
        authentic_seals = []
        for row in rows:
            if not (seal := self._parse_trusted_seal(row)):
                self._violations.add_for_log("seal", self._log_id, f"the seal at size {row.size} was changed or forged")
                continue
            if self._last_seal and row.number != self._last_seal.number + 1:
                message = f"seals between the sizes {self._last_seal.size} and {row.size} are missing"
                self._violations.add_for_log("seal", self._log_id, message)
            self._last_seal = row
            authentic_seals.append(seal)
        if is_log_start and not authentic_seals:
            self._violations.add_for_log("seal", self._log_id, "its first seal is missing")
        self.seal_count += len(authentic_seals)
        return authentic_seals

    def _append_tile(
        self, leaves: bytes, is_valid: bool, tile_seals: list[Seal], stored_roots: list[bytes]
    ) -> list[HashRun]:
        """Append one tile. For a corrupt one, append its stored hash, so that later records can still be verified."""
        previous_frontier, tile_start = self._frontier.copy(), self._frontier.size
        end_seq, new_runs, mismatch_size = tile_start + len(leaves) // HASH_SIZE, [], 0
        for size, root in [*((seal.size, seal.root) for seal in tile_seals), (end_seq, None)]:
            new_runs += self._frontier.extend(
                leaves[(self._frontier.size - tile_start) * HASH_SIZE : (size - tile_start) * HASH_SIZE]
            )
            if root == self._frontier.root:
                self._verified_size, self._is_root_invalid = size, False
            elif root and not mismatch_size:
                mismatch_size = size
        if is_valid and not mismatch_size and (not new_runs or stored_roots == [new_runs[0].hashes]):
            return new_runs
        if new_runs and len(stored_roots) == 1 and stored_roots != [new_runs[0].hashes]:
            parent_runs = previous_frontier.extend(stored_roots[0], level=1)
            if not is_valid or self._is_sealed_prefix(end_seq, previous_frontier.root):
                if is_valid:
                    self._report_mismatch(max(self._verified_size, tile_start), mismatch_size or end_seq)
                self._frontier, self._verified_size = previous_frontier, end_seq
                return parent_runs
        if is_valid and mismatch_size and not self._is_root_invalid:
            self._report_mismatch(self._verified_size, mismatch_size)
        self._is_root_invalid |= bool(mismatch_size) or not is_valid
        return new_runs

    def _is_sealed_prefix(self, size: int, root: bytes) -> bool:
        return tree_reader.is_prefix(self._client, size, root, self._trusted_seal)

    def _report_mismatch(self, first_seq: int, end_seq: int) -> None:
        first_seq = min(first_seq, end_seq - 1)
        location = format_seq_range(first_seq, end_seq - 1)
        message = f"{location}: not what was sealed. A record was changed together with its leaf hash"
        self._violations.add_for_log("changed", self._log_id, message, first_seq, end_seq - 1)
