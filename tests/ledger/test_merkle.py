import json
import random
from base64 import b64decode
from hashlib import sha256
from pathlib import Path

import pyarrow as pa
import pytest

from threadledger.ledger import merkle
from threadledger.records import digests

VECTORS_DIRECTORY = Path(__file__).parents[3] / "shared" / "public"


def load_vectors(name):
    path = VECTORS_DIRECTORY / f"merkle-{name}.jsonl"
    if not path.exists():
        pytest.skip("the transparency-dev proof vectors are not available")
    cases = [json.loads(line) for line in path.read_text().splitlines()]
    assert {case["wantErr"] for case in cases} == {True, False}
    return [(case, [b64decode(node) for node in case["proof"] or []]) for case in cases]


def test_inclusion_vectors():
    for case, proof in load_vectors("inclusion"):
        root, leaf = b64decode(case["root"]), b64decode(case["leafHash"])
        assert merkle.verify_inclusion(root, case["treeSize"], leaf, case["leafIdx"], proof) != case["wantErr"], case


def test_consistency_vectors():
    for case, proof in load_vectors("consistency"):
        old_root, new_root = b64decode(case["root1"]), b64decode(case["root2"])
        assert merkle.verify_consistency(new_root, case["size2"], old_root, case["size1"], proof) != case["wantErr"], (
            case
        )


@pytest.mark.parametrize("count", [0, 1, 511, 512, 3000])
def test_batch_digests_match_hashlib(count):
    rng = random.Random(count)
    entries = [rng.randbytes(rng.choice([0, 1, 65, 1000])) for _ in range(count + 1)]
    sliced = pa.array(entries, pa.large_binary())[1:]
    assert digests.hash_entries(sliced) == b"".join(sha256(entry).digest() for entry in entries[1:])


def compute_reference_root(leaves):
    if len(leaves) < 2:
        return leaves[0] if leaves else sha256().digest()
    left_size = 1
    while left_size * 2 < len(leaves):
        left_size *= 2
    return sha256(
        b"\x01" + compute_reference_root(leaves[:left_size]) + compute_reference_root(leaves[left_size:])
    ).digest()


class InMemoryTree:
    """A tree that is built from batches of random size, with its stored levels in memory."""

    def __init__(self, size, rng):
        self.leaves = merkle.split_hashes(rng.randbytes(32 * size))
        self.levels = {0: b"".join(self.leaves)}
        self.frontier = merkle.Frontier()
        self.read_hash_count = 0
        while (offset := self.frontier.size) < size:
            batch = self.leaves[offset : offset + rng.choice([1, 3, 255, 256, 9000])]
            for level, first_index, hashes in self.frontier.extend(b"".join(batch)):
                assert len(self.levels.setdefault(level, b"")) == first_index * 32
                self.levels[level] += hashes

    def read_tiles(self, level, tiles):
        self.read_hash_count += 256 * len(tiles)
        return {tile: self.levels[level][tile * 8192 : (tile + 1) * 8192] for tile in tiles}


@pytest.mark.parametrize("size", [0, 1, 2, 7, 255, 256, 257, 1000, 66_000])
def test_root_matches_rfc_definition(size):
    memory_tree = InMemoryTree(size, random.Random(size))
    assert memory_tree.frontier.root == compute_reference_root(memory_tree.leaves)
    assert merkle.StoredTree(memory_tree.read_tiles).load_frontier(size) == memory_tree.frontier


def test_proofs_verify_with_bounded_tile_reads():
    rng = random.Random(6)
    memory_tree = InMemoryTree(70_000, rng)
    pairs = [(old_size, new_size) for new_size in range(1, 12) for old_size in range(1, new_size + 1)]
    pairs += [sorted(rng.sample(range(1, 70_001), 2)) for _ in range(40)] + [(256, 65_536), (65_536, 70_000)]
    for old_size, new_size in pairs:
        memory_tree.read_hash_count = 0
        tree = merkle.StoredTree(memory_tree.read_tiles)
        old_root, new_root = tree.load_frontier(old_size).root, tree.load_frontier(new_size).root
        [proof] = tree.build_inclusion_proofs([old_size - 1], new_size)
        assert merkle.verify_inclusion(new_root, new_size, memory_tree.leaves[old_size - 1], old_size - 1, proof)
        assert not merkle.verify_inclusion(new_root, new_size, rng.randbytes(32), old_size - 1, proof)
        assert merkle.verify_consistency(
            new_root, new_size, old_root, old_size, tree.build_consistency_proof(old_size, new_size)
        )
        assert not merkle.verify_consistency(
            new_root, new_size, rng.randbytes(32), old_size, tree.build_consistency_proof(old_size, new_size)
        )
        assert memory_tree.read_hash_count <= 7 * 256


def test_missing_hashes_raise():
    memory_tree = InMemoryTree(300, random.Random(1))
    memory_tree.levels[1] = b""
    with pytest.raises(merkle.MissingHashesError, match="0 to 255"):
        merkle.StoredTree(memory_tree.read_tiles).build_inclusion_proofs([299], 300)
