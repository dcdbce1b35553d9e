"""The derived rows of random threads are independent of row order and of other threads."""

import random

import polars as pl
import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support import finding_scenarios, otlp
from tests.support.finding_scenarios import PAUSED, ThreadBuilder
from threadledger.processors.derivation import attribute_parts
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.processors.derivation.derive import ExtractedFields, derive_tables
from threadledger.receiver.decoder import decode_request
from threadledger.records.batch import Batch


def generate_scenario(rng):
    builder = ThreadBuilder(rng.choice(["support", "ops"]), start_ns=10**18).add_run(
        attrs=finding_scenarios.build_version_attribute("1")
    )
    for _ in range(rng.randrange(30)):
        offset_seconds, call, amount = rng.randrange(2, 12), rng.choice([None, "c1", "c2"]), rng.choice([20, 600, 9000])
        outcome = rng.choice([{}, {}, {"error": "down"}, PAUSED])
        match rng.randrange(8):
            case 0:
                builder.add_run(offset_seconds, 3, finding_scenarios.build_version_attribute(rng.choice("12")))
            case 1:
                builder.add_chat(offset_seconds, model=rng.choice(["gpt-4o", "gpt-3.5-turbo"]), **outcome)
            case 2 if rng.random() < 0.7:
                decision = rng.choice([None, "approve", "approve", "reject", "edit", "respond"])
                reviewer, tool = rng.choice([None, "ada", "bo"]), rng.choice(["refund", None])
                builder.add_review(
                    decision,
                    offset_seconds,
                    amount,
                    call,
                    reviewer,
                    edited=550 if decision == "edit" else None,
                    tool=tool,
                )
            case _:
                builder.add_tool_call(
                    rng.choice(["refund", "refund", "lookup", "shell"]),
                    offset_seconds,
                    call,
                    {"amount": amount},
                    **outcome,
                )
    return builder


def extract_fields(builders, config):
    items = [item for builder in builders for item in builder.items]
    spans = decode_request(
        otlp.encode_traces(*(item for item in items if isinstance(item, Span))), "traces", "protobuf"
    )
    logs = decode_request(otlp.encode_logs(*(item for item in items if not isinstance(item, Span))), "logs", "protobuf")
    batch = Batch.concat([spans.batch, logs.batch])
    return ExtractedFields.from_batch(
        attribute_parts.add_lifted_attributes(batch.with_columns(tenant="default", seq=list(range(len(batch))))), config
    )


def derive_rows(fields, config, threads):
    frames = derive_tables(fields, config)
    frames["spans"] = frames["spans"]["thread_id", "span_id", "verdict", "approval_state", "approval_id"]
    return [
        frames[table].filter(pl.col("thread_id").is_in(threads)).drop("seq", strict=False).sort(key).to_dicts()
        for table, key in (("findings", "finding_id"), ("approvals", "approval_id"), ("spans", "span_id"))
    ]


@pytest.mark.parametrize("seed", range(3))
def test_order_and_thread_independence(seed):
    rng = random.Random(seed)
    config = (
        DerivationConfig()
        .with_policy(finding_scenarios.POLICY, 0)
        .with_policy(f"{finding_scenarios.POLICY}name: later", 10**18 + 6 * 10**9)
    )
    builders = [generate_scenario(rng) for _ in range(60)]
    fields, threads = extract_fields(builders, config), [builder.id for builder in builders]
    expected = derive_rows(fields, config, threads)
    assert len({finding["kind"] for finding in expected[0]}) >= 9
    shuffled = ExtractedFields(
        *(rows.sample(fraction=1, shuffle=True, seed=seed) for rows in (fields.spans, fields.events))
    )
    assert derive_rows(shuffled, config, threads) == expected
    for builder in builders[:6]:
        assert derive_rows(extract_fields([builder], config), config, [builder.id]) == [
            [row for row in rows if row["thread_id"] == builder.id] for rows in expected
        ]
