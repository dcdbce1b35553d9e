"""Serializes tables as Arrow IPC streams, the format of the spool, the journal and ClickHouse inserts."""

import pyarrow as pa


class _BufferSink(list[bytes]):
    closed = False
    write = list.append


def serialize_to_buffers(table: pa.Table) -> list[bytes]:
    """Return the stream as consecutive buffers. The large ones reference the table's memory and are not copies."""
    _write_stream(table, buffers := _BufferSink())
    return buffers


def serialize_table(table: pa.Table) -> memoryview:
    """Return the stream as one buffer. Arrow makes the copy, because joining the buffers would hold the GIL."""
    _write_stream(table, size_counter := pa.MockOutputStream())
    _write_stream(table, pa.FixedSizeBufferWriter(buffer := pa.allocate_buffer(size_counter.size())))
    return memoryview(buffer)


def _write_stream(table: pa.Table, sink: object) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
