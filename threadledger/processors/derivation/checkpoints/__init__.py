"""Checkpoints: their tree, the join from spans to them, human reviews, and each thread's state."""

from threadledger.processors.derivation.checkpoints.states import derive_thread_states
from threadledger.processors.derivation.checkpoints.steps import (
    DERIVED_COLUMNS,
    FIELD_COLUMNS,
    REVIEW_COLUMNS,
    TABLE,
    add_checkpoint_fields,
    build_review_rows,
    join_checkpoints,
)

__all__ = [
    "DERIVED_COLUMNS",
    "FIELD_COLUMNS",
    "REVIEW_COLUMNS",
    "TABLE",
    "add_checkpoint_fields",
    "build_review_rows",
    "derive_thread_states",
    "join_checkpoints",
]
