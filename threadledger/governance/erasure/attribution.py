"""Attributes the records of a graph to one user, to other users, or to no user."""

from collections.abc import Collection

import numpy as np
import polars as pl

from threadledger.governance.erasure.identity_links import REVIEWER_KEY, THREAD_KEY
from threadledger.governance.erasure.record_graph import RecordGraph
from threadledger.processors.content import evaluations
from threadledger.records.arrays import Array
from threadledger.records.batch import EMPTY_TRACE_ID
from threadledger.records.record import Kind

_IS_EVALUATION = pl.col("name") == evaluations.EVENT_NAME


class UserAttribution:
    """The attributes that start with `is_` or `names_` are masks over `graph.rows`."""

    def __init__(self, graph: RecordGraph, user_digests: Collection[str], user_keys: Collection[str]) -> None:
        """`user_keys` are the attribute keys whose value is a user id."""
        self.graph, self._user_keys = graph, user_keys
        identities = graph.identities.filter(pl.col("key") != THREAD_KEY)
        matches = identities.filter(pl.col("digest").is_in(list(user_digests)))
        self.is_reviewer = graph.mark_rows(matches.filter(key=REVIEWER_KEY))
        matches = matches.filter(pl.col("key") != REVIEWER_KEY)
        is_covered = graph.mark_matches(pl.col("is_covered"))
        self.names_user = graph.mark_rows(matches) & is_covered
        # An evaluator or an approver of a run is not its user.
        is_third_party = graph.mark_matches(
            (pl.col("kind") == Kind.LOG) & pl.col("name").str.contains(r"^(threadledger|gen_ai\.(agent|evaluation))\.")
        )
        other_identities = self._find_other_users(identities, matches)
        names_other = graph.mark_rows(other_identities) & ~graph.mark_rows(matches) & ~is_third_party & is_covered
        names_user = self.names_user & ~graph.mark_matches(_IS_EVALUATION)

        # Identifiers take precedence in this order: the span's, its log records', the nearest ancestor's, the trace's.
        is_span, propagates_user = graph.mark_matches(pl.col("is_span")), names_user & ~is_third_party
        user_nodes = graph.mark_nodes(propagates_user & is_span) | (
            graph.mark_nodes(propagates_user) & ~graph.mark_nodes(names_other & is_span)
        )
        nearest = graph.tree.find_nearest(user_nodes | graph.mark_nodes(names_other))
        has_owner = graph.mark_rows_of_nodes(nearest >= 0)
        is_under_user = graph.mark_rows_of_nodes((nearest >= 0) & user_nodes[nearest])
        in_user_trace, in_other_trace = graph.mark_traces(propagates_user), graph.mark_traces(names_other)
        inherits_user = np.where(has_owner, is_under_user, in_user_trace & ~in_other_trace)
        inherits_other = np.where(has_owner, ~is_under_user, in_other_trace & ~in_user_trace)
        self.is_user_record: Array = names_user | (inherits_user & ~names_other & is_covered)
        self.is_other_user_record: Array = ~self.is_user_record & (names_other | inherits_other)

        self.nearest_threads = graph.get_nearest_threads()
        self.user_threads = self._list_threads(self.is_user_record)
        self.other_user_threads = self._list_threads(self.is_other_user_record)

    def _find_other_users(self, identities: pl.DataFrame, matches: pl.DataFrame) -> pl.DataFrame:
        """Return the user ids, except the user's aliases.

        An alias shares a record with the user's id, or is the only id under another key in one of the user's traces.
        """
        candidates = identities.filter(pl.col("key").is_in([*self._user_keys, *matches["key"].unique()]))
        traces = self.graph.rows["row", "trace_id"].filter(pl.col("trace_id") != EMPTY_TRACE_ID)
        user_traces = matches.join(traces, "row")
        in_same_trace = (
            candidates.join(traces, "row")
            .join(user_traces, "trace_id", "semi")
            .join(user_traces, ["trace_id", "key"], "anti")
            .filter(pl.col("digest").n_unique().over("trace_id", "key") == 1)
        )
        aliases = pl.concat([identities.join(matches, "row", "semi")["digest"], in_same_trace["digest"]])
        return candidates.filter(~pl.col("digest").is_in(aliases.unique().implode()))

    def _list_threads(self, row_mask: Array) -> set[str]:
        columns = (self.graph.rows["thread_id"], self.nearest_threads)
        return {thread_id for column in columns for thread_id in column.filter(row_mask).unique()} - {""}
