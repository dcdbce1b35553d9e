"""A vectorized Bloom filter over 64-bit hashes."""

import numpy as np

from threadledger.records.arrays import Array

_LOG2_BIT_COUNT = 28
_LOG2_WORD_BITS = 6
_BITS_PER_KEY = 5


class BloomFilter:
    """It has a fixed size of 32 MiB, so its false positive rate rises as it fills."""

    def __init__(self) -> None:
        # With `np.zeros` each page would fault twice: on the first read, and on the first write.
        self._words = np.full(2 ** (_LOG2_BIT_COUNT - _LOG2_WORD_BITS), 0, np.uint64)

    def add(self, hashes: Array) -> None:
        np.bitwise_or.at(self._words, *_locate_bits(hashes))

    def may_contain(self, hashes: Array) -> Array:
        word_indexes, bit_masks = _locate_bits(hashes)
        return np.asarray(self._words[word_indexes] & bit_masks == bit_masks)


def _locate_bits(hashes: Array) -> tuple[Array, Array]:
    """Return a word index and a bit mask for each hash. With all its bits in one word, a key touches one page."""
    bit_masks = np.zeros(len(hashes), np.uint64)
    for shift in range(0, _BITS_PER_KEY * _LOG2_WORD_BITS, _LOG2_WORD_BITS):
        bit_masks |= np.uint64(1) << (hashes >> np.uint64(shift) & np.uint64(63))
    return hashes >> np.uint64(64 - _LOG2_BIT_COUNT + _LOG2_WORD_BITS), bit_masks
