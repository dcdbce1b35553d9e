"""Coverage-guided fuzzing of the input parsers: python -m tests.fuzz.readers TARGET -max_total_time=60

Requires `pip install atheris`. Any exception other than an invalid-input or size-limit error is a bug.
"""

import contextlib
import io
import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import otlp
from threadledger.runtime import tuning

tuning.tune_process()
with atheris.instrument_imports(include=["threadledger"]):
    from threadledger.common import yaml_loader
    from threadledger.errors import BadInput, TooLargeError
    from threadledger.processors.derivation import attribute_parts
    from threadledger.processors.derivation.config import DerivationConfig
    from threadledger.processors.pricing import Prices
    from threadledger.processors.redaction import RedactionRules, Redactor
    from threadledger.receiver import file_reader
    from threadledger.receiver.decoder import decode_request
    from threadledger.records import leaf, packing

RULES, REDACTOR = DerivationConfig(), Redactor(RedactionRules(), b"key")
TEMP_DIRECTORY = Path(tempfile.mkdtemp())
VALUES = {"list": [1, 2.5, b"x", {"password": "hunter2hunter2"}], "gen_ai.input.messages": '[{"role": "user"}]'}
SPAN = otlp.build_chat_span(
    VALUES, thread="t", error="no", events=[{"name": "e", "attributes": otlp.build_attributes(VALUES)}], links=[{}]
)
TRACES = otlp.encode_traces(SPAN, otlp.build_tool_span(parent=SPAN))
TRACES_JSON = json_format.MessageToJson(ExportTraceServiceRequest.FromString(TRACES), indent=None).encode()


def fuzz_request(signal, encoding, data):
    batch = decode_request(data, signal, encoding).batch
    if len(batch):
        packed = packing.pack_batch(
            attribute_parts.add_lifted_attributes(REDACTOR.redact(batch)),
            partial(attribute_parts.get_part, mapping=RULES.mapping),
            b"",
        )
        assert len(packing.unpack_batch(packed).to_records()) == len(leaf.compute_leaf_hashes(packed)) == len(batch)


def fuzz_file(data):
    for message in file_reader.read_messages(io.BufferedReader(io.BytesIO(data))):
        message.validate()


TARGETS = {
    "traces": (partial(fuzz_request, "traces", "protobuf"), [TRACES]),
    "logs": (
        partial(fuzz_request, "logs", "protobuf"),
        [otlp.encode_logs(otlp.build_log("name", VALUES, span=SPAN, body=VALUES))],
    ),
    "json": (partial(fuzz_request, "traces", "json"), [TRACES_JSON]),
    "files": (fuzz_file, [TRACES, TRACES_JSON + b"\n" + TRACES_JSON, len(TRACES).to_bytes(4) + TRACES]),
    "policy": (
        lambda data: RULES.with_policy(yaml_loader.decode_text(data), 1),
        [Path("examples/policy.yaml").read_bytes()],
    ),
    "prices": (lambda data: Prices.parse(yaml_loader.decode_text(data)), [Path("examples/prices.yaml").read_bytes()]),
}


def main():
    target, seeds = TARGETS[sys.argv.pop(1)]
    (seed_directory := TEMP_DIRECTORY / "seeds").mkdir()
    for index, seed in enumerate(seeds):
        (seed_directory / str(index)).write_bytes(seed)

    def run_target(data):
        with contextlib.suppress(BadInput, TooLargeError):
            target(data)

    atheris.Setup([*sys.argv, f"-artifact_prefix={TEMP_DIRECTORY}/", str(seed_directory)], run_target)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
