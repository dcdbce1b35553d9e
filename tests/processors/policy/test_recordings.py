import polars as pl
import pytest

from tests.support.derived_spans import RECORDINGS, load_recording
from threadledger.processors.derivation import attribute_parts, events
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.processors.derivation.derive import ExtractedFields, derive_tables


@pytest.mark.parametrize("name", [name for name in RECORDINGS if not name.startswith("case-")])
def test_default_policy_findings(name):
    batch, expected = load_recording(name)
    fields = ExtractedFields.from_batch(attribute_parts.add_lifted_attributes(batch), DerivationConfig())
    frames = derive_tables(
        ExtractedFields(*events.collapse_resends(fields.spans, fields.events)[:2]), DerivationConfig()
    )
    replayed = [
        (thread_id, "repeated_side_effect", "issue_refund")
        for thread_id, expected_thread in expected["threads"].items()
        if name.startswith("langgraph-") and expected_thread["tool_calls"].get("issue_refund") == 2
    ]
    assert len(replayed) == name.startswith("langgraph-")
    assert frames["findings"]["thread_id", "kind", "tool"].rows() == replayed
    assert frames["spans"].filter(pl.col("policy_version") != DerivationConfig().policies.current.version).is_empty()
