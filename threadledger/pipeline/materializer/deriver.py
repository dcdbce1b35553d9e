"""Runs the pure derivation on a working set, and loads the records and ancestors that it needs."""

from dataclasses import dataclass
from functools import partial

import polars as pl

from threadledger.pipeline.materializer.row_keys import THREAD_KEY, TRACE_KEY, hash_rows, is_in
from threadledger.pipeline.materializer.volume_index import VolumeIndex
from threadledger.pipeline.materializer.working_set import WorkingSet
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.processors.derivation.derive import EMPTY_FIELDS, ExtractedFields, Frames, derive_tables
from threadledger.processors.derivation.resends import deduplicate_spans
from threadledger.records import packing
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import records
from threadledger.storage.queries.retained_verdicts import RetainedVerdictIndex


@dataclass(frozen=True)
class Deriver:
    client: ClickHouseClient
    config: DerivationConfig
    digest_key: bytes
    volume_index: VolumeIndex
    retained_verdicts: RetainedVerdictIndex

    def derive_open_rows(
        self,
        working_set: WorkingSet,
        new_fields: ExtractedFields = EMPTY_FIELDS,
        *,
        from_records: bool = False,
        closing_pointers: pl.DataFrame | None = None,
    ) -> Frames:
        """Return the rows of the open volumes of `working_set` with `new_fields` added. `working_set` may grow.

        `from_records` ignores the fields in stored rows. `closing_pointers` are records that move to closed volumes.
        """
        while True:
            fields = ExtractedFields.concat([*self._get_stored_fields(working_set.frames, from_records), new_fields])
            if closing_pointers is None:
                frames, _ = self._derive_with_ancestors(fields, volume=0)
            else:
                frames, _ = self._derive_with_ancestors(fields.exclude_records(closing_pointers), volume=None)
            # A span may be assigned to a thread that no record references, such as one whose id is its trace id.
            if not working_set.add_derived_threads(frames):
                return self.volume_index.pin_sort_keys(frames)

    def derive_closed_volume(self, volume: int, pointers: pl.DataFrame) -> Frames:
        """Derive the rows of the closed volume `volume` from the records at `pointers`."""
        frames, ancestor_keys = self._derive_with_ancestors(ExtractedFields.concat(self.load_fields(pointers)), volume)
        row_volume = pl.when(pl.col("thread_id") != "").then(volume).otherwise(0).cast(pl.UInt64)
        frames = {table: rows.with_columns(volume=row_volume) for table, rows in frames.items()}
        ancestor_ids = ancestor_keys.group_by(TRACE_KEY).agg(ancestor_ids="span_id")
        dependencies = frames["traces"].unique(TRACE_KEY).join(ancestor_ids, TRACE_KEY)
        frames["traces"] = frames["traces"].update(
            dependencies.select(*TRACE_KEY, "thread_id", needs="ancestor_ids"), on=[*TRACE_KEY, "thread_id"]
        )
        return self.volume_index.pin_sort_keys(frames)

    def derive_unassigned_events(self, stored_events: pl.DataFrame) -> pl.DataFrame:
        """Derive rows from the records of `stored_events`, which belong to no thread."""
        return derive_tables(ExtractedFields.concat(self.load_fields(stored_events)), self.config)["events"]

    def load_fields(self, pointers: pl.DataFrame) -> list[ExtractedFields]:
        chunks = records.iter_packed_at(self.client, pointers[records.POINTER], records.COLUMNS_WITHOUT_PROOF)
        return [ExtractedFields.from_batch(packing.unpack_batch(packed), self.config) for packed in chunks]

    def _derive_with_ancestors(self, fields: ExtractedFields, volume: int | None) -> tuple[Frames, pl.DataFrame]:
        """Return the derived rows, and the keys of the ancestors that were searched for outside `volume`."""
        ancestors, ancestor_keys = self.volume_index.load_ancestors(fields, volume, self.load_fields)
        retained_verdicts = self.retained_verdicts.load_verdicts(fields.spans, fields.events)
        load_packed = partial(records.iter_packed_at, self.client)
        fields = deduplicate_spans(fields, self.config.log_order, self.digest_key, load_packed)
        return derive_tables(fields, self.config, ancestors, retained_verdicts), ancestor_keys

    def _get_stored_fields(self, stored: Frames, from_records: bool) -> list[ExtractedFields]:
        """Reuse the fields in stored rows, except for threads that were derived under another configuration."""
        stale_threads = threads = stored["threads"]
        if not from_records:
            stale_threads = threads.filter(threads["rules"] != self.config.get_config_hashes(threads["latest"]))
        if stale_threads.is_empty():
            return [ExtractedFields.from_frames(stored)]
        stale_hashes, current_rows, stale_pointers = hash_rows(stale_threads, THREAD_KEY), {}, []
        for table in ("spans", "events"):
            is_stale = is_in(hash_rows(stored[table], THREAD_KEY), stale_hashes)
            current_rows[table] = stored[table].filter(~is_stale)
            stale_pointers.append(stored[table][records.POINTER].filter(is_stale))
        return [ExtractedFields.from_frames(current_rows), *self.load_fields(pl.concat(stale_pointers))]
