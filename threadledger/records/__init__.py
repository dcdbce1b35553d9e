"""The representations of a record: in memory, packed for storage, and as a Merkle tree leaf."""
