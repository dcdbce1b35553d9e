"""Vectorized SHA-256."""

from binascii import unhexlify
from hashlib import sha256

import polars as pl
import polars_hash
import pyarrow as pa

_MIN_VECTORIZED_ENTRIES = 512
_HEX_DIGEST = polars_hash.col("entry").chash.sha2_256()


def hash_entries(entries: pa.Array) -> bytes:
    """Return the concatenated digests of `entries`."""
    if len(entries) < _MIN_VECTORIZED_ENTRIES:
        return b"".join([sha256(entry).digest() for entry in entries.to_pylist()])
    hex_digests = pl.DataFrame({"entry": entries}).select(_HEX_DIGEST).to_series().rechunk()
    return unhexlify(hex_digests.to_arrow(compat_level=pl.CompatLevel.oldest()).buffers()[2])
