"""The Merkle tree of RFC 9162, section 2.1: appending leaves, building proofs and verifying them.

Only every eighth height of a tree is stored. Level 0 is the leaves, and a hash of level n is the root of 256 hashes of
level n - 1, which form a tile. Any node is at most 255 hashing steps away from one tile.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from threadledger.records import arrays, digests

HASH_SIZE = 32
TILE_HEIGHT = 8
TILE_WIDTH = 1 << TILE_HEIGHT
EMPTY_ROOT = sha256(b"").digest()

ReadTiles = Callable[[int, Sequence[int]], Mapping[int, bytes]]
"""Takes a level and tile indexes, and returns each tile's concatenated hashes, up to the first missing one."""


class MissingHashesError(LookupError):
    """The store lacks hashes that the tree requires."""


class HashRun(NamedTuple):
    """Consecutive hashes of one stored level, concatenated."""

    level: int
    first_index: int
    hashes: bytes


def hash_children(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


def hash_pairs(hashes: bytes) -> bytes:
    """Hash each pair of adjacent hashes. An unpaired last hash is ignored."""
    pair_count = len(hashes) // (2 * HASH_SIZE)
    messages = np.ones((pair_count, 1 + 2 * HASH_SIZE), np.uint8)
    messages[:, 1:] = np.frombuffer(hashes, np.uint8, pair_count * 2 * HASH_SIZE).reshape(pair_count, 2 * HASH_SIZE)
    return digests.hash_entries(arrays.to_fixed_binary(messages, messages.shape[1]))


def compute_tile_roots(hashes: bytes) -> list[bytes]:
    """Return the root of each complete tile."""
    for _ in range(TILE_HEIGHT):
        hashes = hash_pairs(hashes)
    return split_hashes(hashes)


def split_hashes(hashes: bytes) -> list[bytes]:
    return [hashes[offset : offset + HASH_SIZE] for offset in range(0, len(hashes), HASH_SIZE)]


def _fold_peaks(peaks: Sequence[bytes]) -> bytes:
    """Return the root over complete subtrees, ordered from the smallest (rightmost) to the largest."""
    if not peaks:
        return EMPTY_ROOT
    root = peaks[0]
    for peak in peaks[1:]:
        root = hash_children(peak, root)
    return root


@dataclass
class Frontier:
    """The state needed to extend a tree: the root of one complete subtree for each bit that is set in `size`."""

    size: int = 0
    peaks: dict[int, bytes] = field(default_factory=dict)

    @property
    def root(self) -> bytes:
        return _fold_peaks([self.peaks[height] for height in sorted(self.peaks)])

    def copy(self) -> Frontier:
        return Frontier(self.size, dict(self.peaks))

    def extend(self, hashes: bytes, level: int = 0) -> list[HashRun]:
        """Append leaves, or complete subtrees of `level`, and return the new hashes of the stored levels above."""
        height = level * TILE_HEIGHT
        if self.size % (1 << height):
            raise ValueError(f"a tree of size {self.size} does not end on a subtree of level {level}")
        added_leaf_count = len(hashes) // HASH_SIZE << height
        new_runs = []
        while hashes:
            hashes = self.peaks.pop(height, b"") + hashes
            if len(hashes) // HASH_SIZE % 2:
                self.peaks[height] = hashes[-HASH_SIZE:]
            hashes = hash_pairs(hashes)
            height += 1
            if hashes and height % TILE_HEIGHT == 0:
                new_runs.append(HashRun(height // TILE_HEIGHT, self.size >> height, hashes))
        self.size += added_leaf_count
        return new_runs


def _list_subtrees(start: int, end: int) -> list[tuple[int, int]]:
    """Return the height and index of the complete subtrees that cover the leaves `start` to `end`, smallest first."""
    leaf_count = end - start
    return [(height, (end >> height) - 1) for height in range(leaf_count.bit_length()) if leaf_count >> height & 1]


def _compute_left_size(leaf_count: int) -> int:
    return 1 << (leaf_count - 1).bit_length() - 1


def _list_inclusion_ranges(index: int, size: int) -> list[tuple[int, int]]:
    """Return the leaf ranges whose hashes form the inclusion proof of leaf `index`, from the leaf up."""
    start, end, path = 0, size, []
    while end - start > 1:
        middle = start + _compute_left_size(end - start)
        if index < middle:
            path.append((middle, end))
            end = middle
        else:
            path.append((start, middle))
            start = middle
    return path[::-1]


def _list_consistency_ranges(old_size: int, new_size: int) -> list[tuple[int, int]]:
    """Return the leaf ranges whose hashes form the consistency proof from `old_size` to `new_size`, bottom up."""
    start, end, path = 0, new_size, []
    while end != old_size:
        middle = start + _compute_left_size(end - start)
        if old_size <= middle:
            path.append((middle, end))
            end = middle
        else:
            path.append((start, middle))
            start = middle
    if start:
        path.append((start, end))
    return path[::-1]


class StoredTree:
    """Computes roots and proofs from stored tiles. It caches every tile that it reads, so create one per operation."""

    def __init__(self, read_tiles: ReadTiles) -> None:
        self._read_tiles = read_tiles
        self._tiles: dict[tuple[int, int], list[bytes]] = {}
        self._range_hashes: dict[tuple[int, int], bytes] = {}

    def load_frontier(self, size: int) -> Frontier:
        self._load_ranges([(0, size)])
        return Frontier(size, {height: self._get_node(height, index) for height, index in _list_subtrees(0, size)})

    def build_inclusion_proofs(self, indexes: Iterable[int], size: int) -> list[list[bytes]]:
        """Return one proof for each leaf in `indexes`, in a tree of `size` leaves."""
        paths = []
        for index in indexes:
            if not 0 <= index < size:
                raise ValueError(f"a tree of size {size} has no leaf {index}")
            paths.append(_list_inclusion_ranges(index, size))
        self._load_ranges({leaf_range for path in paths for leaf_range in path})
        return [[self._range_hashes[leaf_range] for leaf_range in path] for path in paths]

    def build_consistency_proof(self, old_size: int, new_size: int) -> list[bytes]:
        if not 0 < old_size <= new_size:
            raise ValueError(f"there is no consistency proof from size {old_size} to size {new_size}")
        path = _list_consistency_ranges(old_size, new_size)
        self._load_ranges(path)
        return [self._range_hashes[leaf_range] for leaf_range in path]

    def _load_ranges(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Compute the hashes of `ranges`, with one read for each level."""
        subtrees_by_range = {
            leaf_range: _list_subtrees(*leaf_range) for leaf_range in ranges if leaf_range not in self._range_hashes
        }
        uncached_tiles: defaultdict[int, set[int]] = defaultdict(set)
        for subtrees in subtrees_by_range.values():
            for height, index in subtrees:
                level, tile = _locate_tile(height, index)
                if (level, tile) not in self._tiles:
                    uncached_tiles[level].add(tile)
        for level, tiles in uncached_tiles.items():
            hashes_by_tile = self._read_tiles(level, sorted(tiles))
            for tile in tiles:
                layers = [hashes_by_tile.get(tile, b"")]
                while len(layers) < TILE_HEIGHT:
                    layers.append(hash_pairs(layers[-1]))
                self._tiles[level, tile] = layers
        for leaf_range, subtrees in subtrees_by_range.items():
            self._range_hashes[leaf_range] = _fold_peaks([self._get_node(height, index) for height, index in subtrees])

    def _get_node(self, height: int, index: int) -> bytes:
        layer = height % TILE_HEIGHT
        offset = index % (TILE_WIDTH >> layer) * HASH_SIZE
        node = self._tiles[_locate_tile(height, index)][layer][offset : offset + HASH_SIZE]
        if not node:
            raise MissingHashesError(f"hashes of records {index << height} to {(index + 1 << height) - 1} are missing")
        return node


def _locate_tile(height: int, index: int) -> tuple[int, int]:
    level, layer = divmod(height, TILE_HEIGHT)
    return level, index >> TILE_HEIGHT - layer


def verify_inclusion(root: bytes, size: int, leaf: bytes, index: int, proof: Sequence[bytes]) -> bool:
    """Return whether `proof` shows that the tree with `root` and `size` has `leaf` at `index`."""
    if not 0 <= index < size or any(len(node) != HASH_SIZE for node in (leaf, *proof)):
        return False
    path = _list_inclusion_ranges(index, size)
    if len(path) != len(proof):
        return False
    for (start, _), sibling in zip(path, proof, strict=True):
        leaf = hash_children(leaf, sibling) if start > index else hash_children(sibling, leaf)
    return leaf == root


def verify_consistency(new_root: bytes, new_size: int, old_root: bytes, old_size: int, proof: Sequence[bytes]) -> bool:
    """Return whether `proof` shows that the old tree, which must not be empty, is a prefix of the new tree."""
    if not 0 < old_size <= new_size or any(len(node) != HASH_SIZE for node in proof):
        return False
    path = _list_consistency_ranges(old_size, new_size)
    if len(path) != len(proof):
        return False
    computed_old_root = computed_new_root = old_root
    for (start, end), node in zip(path, proof, strict=True):
        if end == old_size:
            computed_old_root = computed_new_root = node
        elif start >= old_size:
            computed_new_root = hash_children(computed_new_root, node)
        else:
            computed_old_root, computed_new_root = (
                hash_children(node, computed_old_root),
                hash_children(node, computed_new_root),
            )
    return (computed_old_root, computed_new_root) == (old_root, new_root)
