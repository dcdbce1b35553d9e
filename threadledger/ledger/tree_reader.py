"""Reads a log's Merkle tree from ClickHouse, and checks what it yields against a seal."""

from functools import partial

from threadledger.ledger import merkle
from threadledger.ledger.signed_notes import Seal
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import seals


def open_tree(client: ClickHouseClient, log_id: str) -> merkle.StoredTree:
    return merkle.StoredTree(partial(seals.read_tiles, client, log_id))


def is_prefix(client: ClickHouseClient, size: int, root: bytes, seal: Seal) -> bool:
    """Return whether the stored tree proves that the tree with `size` and `root` is a prefix of that of `seal`."""
    if not size or size > seal.size:
        return not size
    try:
        proof = open_tree(client, seal.log_id).build_consistency_proof(size, seal.size)
    except merkle.MissingHashesError:
        return False
    return merkle.verify_consistency(seal.root, seal.size, root, size, proof)


def build_verified_proofs(
    client: ClickHouseClient, seal: Seal, seqs: list[int], leaves: list[bytes]
) -> list[list[bytes] | None]:
    """Return the inclusion proof of each leaf under `seal`, or None where the stored tree has no valid one."""
    try:
        paths = open_tree(client, seal.log_id).build_inclusion_proofs(seqs, seal.size)
    except merkle.MissingHashesError:
        return [None] * len(seqs)
    return [
        path if merkle.verify_inclusion(seal.root, seal.size, leaf, seq, path) else None
        for seq, leaf, path in zip(seqs, leaves, paths, strict=True)
    ]
