"""The records of threads and their complete traces, with the span tree along which ids are inherited."""

from collections.abc import Collection

import numpy as np
import polars as pl

from threadledger.common.timestamps import MAX_TIMESTAMP_NS
from threadledger.governance.erasure import identity_links
from threadledger.governance.erasure.cutoff import Cutoff, mark_covered
from threadledger.governance.erasure.identity_links import THREAD_KEY, IdentityLink, hash_thread_id
from threadledger.processors.derivation.span_tree import SpanTree
from threadledger.records.arrays import Array
from threadledger.records.batch import EMPTY_TRACE_ID
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import erasure as erasure_queries
from threadledger.storage.queries.erasure import UserFilter

_SPAN_KEY = ["trace_id", "span_id"]
_IDENTITY_SCHEMA = {"row": pl.UInt32, "key": pl.String, "digest": pl.String}


class RecordGraph:
    """`rows` has one row for each record, then one for each identity link, whose `seq` is null.

    A node is a span id that a row refers to. Masks are boolean arrays over `rows` or over `nodes`.
    """

    def __init__(
        self,
        client: ClickHouseClient,
        digest_key: bytes,
        tenant: str,
        thread_ids: Collection[str],
        trace_ids: Collection[bytes] = (),
        user: UserFilter | None = None,
        cutoff: Cutoff | None = None,
    ) -> None:
        """Load the records in `thread_ids`, those that match `user`, and every record in the traces of both."""
        stored = erasure_queries.load_trace_records(client, tenant, thread_ids, trace_ids, user)
        # Within a log, the sequence number orders the requests even if the clock stepped back.
        received = pl.col("received")
        arrival = pl.struct(time=received.cum_max().over("log_id"), request=received.rle_id().over("log_id"))
        stored = stored.with_columns(
            is_covered=mark_covered(client, tenant, stored, cutoff), arrival=arrival.rank("dense").cast(pl.Int64)
        )
        threads_by_hash = {hash_thread_id(thread_id): thread_id for thread_id in {*thread_ids, *stored["thread_id"]}}
        trace_keys = stored["trace_id"].unique().bin.encode("hex")
        links = identity_links.load_links(client, tenant, [*threads_by_hash, *trace_keys])
        rows = pl.concat([stored, _build_link_rows(links, threads_by_hash, stored.schema)], how="diagonal")

        self.nodes = (
            rows.filter(pl.col("trace_id") != EMPTY_TRACE_ID, pl.col("span_id") != 0)
            .sort("is_span", descending=True, maintain_order=True)
            .unique(_SPAN_KEY, keep="first", maintain_order=True)
            .select(
                *_SPAN_KEY,
                "parent_span_id",
                has_span=pl.col("is_span") & pl.col("seq").is_not_null(),
                named_thread=pl.when("is_span").then("own_thread_id").otherwise(pl.lit("")),
                arrival=pl.when("is_span").then("arrival").otherwise(MAX_TIMESTAMP_NS),
                tenant=pl.lit(tenant),
            )
        )
        self.tree = SpanTree.from_spans(self.nodes)
        node_columns = self.nodes.select(*_SPAN_KEY, "has_span").with_row_index("node")
        self.rows = rows.with_row_index("row").join(node_columns, _SPAN_KEY, "left", maintain_order="left")
        self._node_indices = self.rows["node"].cast(pl.Int64).fill_null(-1).to_numpy()

        parts = self.rows.head(stored.height)["row", "personal", "own_user"]
        record_identities = [
            (*part, *identity)
            for part in parts["personal", "own_user"].unique().iter_rows()
            for identity in identity_links.extract_identities(digest_key, tenant, *part)
        ]
        schema = {"personal": pl.Binary, "own_user": pl.String, "key": pl.String, "digest": pl.String}
        link_identities = [
            (row, *identity) for row, link in enumerate(links, stored.height) for identity in link.identities
        ]
        parts = parts.join(pl.DataFrame(record_identities, schema, orient="row"), ["personal", "own_user"])
        link_frame = pl.DataFrame(link_identities, _IDENTITY_SCHEMA, orient="row")
        self.identities = pl.concat([parts[[*_IDENTITY_SCHEMA]], link_frame])
        """The key and the digest of each identifier in each row."""

    def mark_matches(self, condition: pl.Expr) -> Array:
        return self.rows.select(condition.fill_null(False)).to_series().to_numpy()

    def mark_rows(self, identities: pl.DataFrame) -> Array:
        return self.mark_matches(pl.col("row").is_in(identities["row"].implode()))

    def mark_nodes(self, row_mask: Array) -> Array:
        node_mask = np.zeros(self.nodes.height + 1, bool)
        node_mask[self._node_indices[row_mask]] = True
        return node_mask[:-1]

    def mark_rows_of_nodes(self, node_mask: Array) -> Array:
        return np.asarray(np.append(node_mask, False)[self._node_indices])

    def mark_traces(self, row_mask: Array) -> Array:
        """Return the rows that share a trace with one in `row_mask`."""
        trace_ids = self.rows["trace_id"].filter(row_mask).unique().implode()
        return self.mark_matches(pl.col("trace_id").is_in(trace_ids) & (pl.col("trace_id") != EMPTY_TRACE_ID))

    def get_nearest_threads(self) -> pl.Series:
        """Return the thread that each row, or else its nearest ancestor, names. A higher ancestor may override it."""
        names = self.nodes["named_thread"]
        nearest = np.append(self.tree.find_nearest((names != "").to_numpy()), -1)[self._node_indices]
        inherited = pl.concat([pl.Series([""]), names]).gather(nearest + 1)
        return self.rows["own_thread_id"].zip_with(self.rows["own_thread_id"] != "", inherited)

    def mark_thread_members(self, thread_ids: Collection[str]) -> Array:
        """Return the rows that are assigned to one of `thread_ids`, name it, or descend from a span that does."""
        hashes = [hash_thread_id(thread_id) for thread_id in thread_ids]
        is_linked = self.mark_rows(self.identities.filter(pl.col("key") == THREAD_KEY, pl.col("digest").is_in(hashes)))
        names_thread = self.mark_matches(pl.col("own_thread_id").is_in(list(thread_ids))) | is_linked
        naming_nodes = self.mark_nodes(names_thread & self.mark_matches(pl.col("is_span")))
        is_unnamed = self.mark_matches(pl.col("thread_id") == pl.col("trace_id").bin.encode("hex"))
        return np.asarray(
            names_thread
            | self.mark_matches(pl.col("thread_id").is_in(list(thread_ids)))
            | self.mark_rows_of_nodes(self.tree.find_nearest(naming_nodes) >= 0)
            | (is_unnamed & self.mark_traces(is_linked))
        )

    def mark_former_members(self, thread_ids: Collection[str]) -> Array:
        """Return the rows that inherited one of `thread_ids` from their trace until more spans arrived."""
        is_named = (self.nodes["named_thread"] != "").to_numpy()
        names_thread = self.nodes["named_thread"].is_in(list(thread_ids)).to_numpy()
        arrival, trace = self.nodes["arrival"].to_numpy(), self.tree.trace

        def find_first_arrival(node_mask: Array) -> Array:
            first_arrivals = np.full(len(trace), MAX_TIMESTAMP_NS)
            np.minimum.at(first_arrivals, trace[node_mask], arrival[node_mask])
            return np.asarray(first_arrivals[trace])

        # A span leaves the thread when its path to a named ancestor is complete, or the trace names a second thread.
        ancestor = np.where(is_named | (self.tree.parent < 0), np.arange(len(trace)), self.tree.parent)
        path_arrival = arrival
        for _ in range(len(trace).bit_length() + 1):
            path_arrival, ancestor = np.maximum(path_arrival, path_arrival[ancestor]), ancestor[ancestor]
        leave_time = np.minimum(
            np.where(is_named[ancestor], path_arrival, MAX_TIMESTAMP_NS),
            find_first_arrival(is_named & (self.tree.find_nearest(names_thread) < 0)),
        )
        join_time = np.maximum(arrival, find_first_arrival(names_thread))
        is_spanless = self.mark_matches(~pl.col("has_span").fill_null(False) & (pl.col("own_thread_id") == ""))
        in_trace = self.mark_traces(self.mark_rows_of_nodes(names_thread))
        return np.asarray(self.mark_rows_of_nodes(join_time < leave_time) | (is_spanless & in_trace))


def _build_link_rows(links: list[IdentityLink], threads_by_hash: dict[str, str], schema: pl.Schema) -> pl.DataFrame:
    values = [
        (
            threads_by_hash.get(link.thread_hash, link.thread_hash),
            bytes.fromhex(link.trace_id) or EMPTY_TRACE_ID,
            int(link.span_id or "0", 16),
            int(link.parent_span_id or "0", 16),
        )
        for link in links
    ]
    columns = {name: schema[name] for name in ("thread_id", *_SPAN_KEY, "parent_span_id")}
    return pl.DataFrame(values, columns, orient="row").with_columns(
        own_thread_id=pl.lit(""), name=pl.lit(""), arrival=pl.lit(0, pl.Int64), is_span=True, is_covered=True
    )
