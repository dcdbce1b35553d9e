"""Searches the files and tables of a data directory for text."""

import shutil
import struct
import subprocess
import sys

import pyarrow as pa

_BLOCK_HEADER = struct.Struct("<16sBII")  # checksum, method, compressed size including these 9 bytes, uncompressed size
_CODECS = {0x82: "lz4_raw", 0x90: "zstd"}
_DUMP_TABLES_SCRIPT = """
import sys, chdb
engine = chdb.connect(sys.argv[1])
for table in engine.query("SELECT name FROM system.tables WHERE database = 'threadledger'", "TSV").bytes().split():
    sys.stdout.buffer.write(engine.query(f"SELECT * FROM threadledger.`{table.decode()}`", "RowBinary").bytes())
"""


def _decompress_blocks(data):
    """Return `data` followed by its decompressed blocks, if ClickHouse compressed it."""
    chunks, offset = [data], 0
    while offset + _BLOCK_HEADER.size <= len(data):
        _, method, compressed_size, uncompressed_size = _BLOCK_HEADER.unpack_from(data, offset)
        if (
            (not 0x82 <= method <= 0xA0 and method != 0x02)
            or compressed_size < 9
            or offset + 16 + compressed_size > len(data)
        ):
            break
        if method in _CODECS and uncompressed_size < 2**30:
            try:
                chunks.append(
                    pa.decompress(
                        data[offset + _BLOCK_HEADER.size : offset + 16 + compressed_size],
                        uncompressed_size,
                        _CODECS[method],
                        asbytes=True,
                    )
                )
            except OSError, ValueError:
                break
        offset += 16 + compressed_size
    return b"".join(chunks)


def find_files_containing(directory, *texts):
    """Return (text, path) for each match in any file, including files that ClickHouse no longer uses."""
    matches = set()
    for path in directory.rglob("*"):
        try:
            data = _decompress_blocks(path.read_bytes()) if path.is_file() else b""
        except FileNotFoundError:
            continue
        matches |= {(text, str(path.relative_to(directory))) for text in texts if text.encode() in data}
    return matches


def find_texts_in_tables(data_dir, *texts):
    """Return the `texts` that occur in any row, replaced rows included, in a copy of a stopped server's tables."""
    copy = shutil.copytree(data_dir / "clickhouse", data_dir.with_name("searched"), symlinks=True)
    rows = subprocess.run([sys.executable, "-c", _DUMP_TABLES_SCRIPT, copy], capture_output=True, check=True).stdout
    shutil.rmtree(copy)
    return {text for text in texts if text.encode() in rows}
