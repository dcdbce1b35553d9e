"""CPU time of redaction and classification in isolation, on batches the size of a group commit."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.harness import BenchmarkContext, ResultRow
from tests.support.workload import Workload
from threadledger.processors.redaction import RedactionRules, Redactor, classify_records
from threadledger.receiver.decoder import decode_request
from threadledger.records.batch import Batch

BATCH_SIZE = 1000


def _measure_us_per_span(operation: Callable[[Batch], object], batches: list[Batch]) -> float:
    operation(batches[0])
    uncached_batches = [
        Batch(batch.rows, batch.attrs) for batch in batches
    ]  # discards values that an earlier step cached
    started = time.process_time()
    for batch in uncached_batches:
        operation(batch)
    return (time.process_time() - started) * 1e6 / sum(map(len, uncached_batches))


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    steps: dict[str, Callable[[Batch], object]] = {
        "Redaction, default rules": Redactor(RedactionRules(), b"key").redact,
        "Classification, default rules": partial(classify_records, rules=RedactionRules()),
        "Redaction with `email: mask`": Redactor(RedactionRules(email="mask"), b"key").redact,
        "Redaction with `keep_content: false`": Redactor(RedactionRules(keep_content=False), b"key").redact,
    }
    for shape in ("lean", "content"):
        bodies = Workload(context.seed, shape).generate_requests(
            max(int(30_000 * context.scale), 5 * BATCH_SIZE), BATCH_SIZE
        )
        batches = [decode_request(body, "traces").batch for body in bodies]
        for name, operation in steps.items():
            yield ResultRow(
                f"{name}, {shape} spans", f"{_measure_us_per_span(operation, batches):.2f} µs of CPU per span"
            )
