import numpy as np
import pytest
from threadledger_sdk import events
from threadledger_sdk.langgraph import event_builder
from threadledger_sdk.sync import open_store

from threadledger.processors.derivation import attribute_parts, checkpoints, derive
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.receiver.decoder import decode_request
from threadledger.records.batch import Batch
from threadledger.records.packing import Part

CONFIG = DerivationConfig()


def derive_results(batch):
    frames = derive.derive_tables(derive.ExtractedFields.from_batch(batch, CONFIG), CONFIG)
    tree = frames["checkpoints"].sort("checkpoint_id")
    decisions = checkpoints.build_review_rows(frames["spans"], frames["events"]).sort("thread_id")
    results = [
        frames["spans"].sort("seq").select(list(checkpoints.DERIVED_COLUMNS)).rows(),
        tree.drop("digest", "channels", "tasks", "pauses").rows(),
        decisions.select("tool", "tool_call_id", "decision", "edited_tool", "decided_at").rows(),
    ]
    return results, str([tree.rows(), decisions.rows()])


@pytest.mark.parametrize("setup", ["official", "openinference", "openllmetry", "langsmith"])
def test_joins_need_only_the_envelope(corpus, setup):
    directory = corpus / f"langgraph-{setup}"
    changes = [
        item
        for item in open_store(str(directory / "checkpoints.sqlite")).read_changes({})
        if not isinstance(item, dict)
    ]
    logs = events.encode_events(
        event for item in changes for event in event_builder.build_stored_events(*item, send_values=True)
    )
    bodies = [(logs, "logs"), *((path.read_bytes(), "traces") for path in sorted(directory.glob("*.traces.pb")))]
    batch = Batch.concat([decode_request(body, signal, "protobuf").batch for body, signal in bodies])
    batch = attribute_parts.add_lifted_attributes(
        batch.with_columns(tenant="default", seq=np.arange(len(batch), dtype=np.uint64))
    )
    in_envelope = np.array([attribute_parts.get_part(key, CONFIG.mapping) == Part.ENVELOPE for key in batch.key_names])
    is_number = np.isin(batch.types, list(b"idb"))

    before, text = derive_results(batch)
    after, remaining_text = derive_results(batch.filter_attrs(in_envelope[batch.key_codes] | is_number))
    assert (after, len(after[2])) == (before, 4)
    for phrase in ("order_id", "return window", "database is down"):
        assert (phrase in text, phrase in remaining_text) == (True, False)
