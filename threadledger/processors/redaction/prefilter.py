"""Select the values of a batch that need an exact search. Most values are excluded here."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from threadledger.processors.redaction.scrubber import ReplaceFunction, Scrubber, ScrubState
from threadledger.processors.redaction.sensitive_keys import NO_KEY, KeyTraits
from threadledger.records import arrays
from threadledger.records.arrays import Array
from threadledger.records.batch import Batch
from threadledger.records.record import BYTES, INT, JSON, STRING

_MAX_SCAN_BYTES = 2**30  # Hyperscan takes a 32-bit length


class ScannedStrings:
    """A string array and the trigger matches in it, from one scan of its buffer."""

    def __init__(self, scrubber: Scrubber, array: pa.Array) -> None:
        self._scrubber = scrubber
        self.offsets = arrays.get_offsets(array)
        self.data = memoryview((array.buffers()[2] if len(array) else None) or b"")

    def __getitem__(self, index: int) -> str:
        return str(self.data[self.offsets[index] : self.offsets[index + 1]], "utf-8")

    def scan_triggers(self) -> Iterator[tuple[int, int, int]]:
        """Yield the value index, the trigger group and the offset in `data` of each match."""
        start, last = int(self.offsets[0]), int(self.offsets[-1])
        while start < last:
            end = (
                last
                if last - start <= _MAX_SCAN_BYTES
                else int(self.offsets[self._get_value_indices(start + _MAX_SCAN_BYTES)])
            )
            groups, offsets = self._scrubber.scanner.scan(self.data[start:end])
            if groups:
                absolute_offsets = np.asarray(offsets) + start
                yield from zip(
                    self._get_value_indices(absolute_offsets).data, groups, absolute_offsets.data, strict=True
                )
            start = end

    @cached_property
    def user_pattern_candidates(self) -> set[int]:
        indices: set[int] = set()
        for pattern in self._scrubber.user_patterns.iter_prefilter_patterns():
            position, end = int(self.offsets[0]), int(self.offsets[-1])
            while position < end and (match := pattern.search(self.data, position, end)):
                # A match that spans adjacent values may hide a match inside any of them.
                first, last = self._get_value_indices(
                    [match.start(), min(max(match.start(), match.end() - 1), end - 1)]
                )
                indices.update(range(first, last + 1))
                position = int(self.offsets[last + 1])
        return indices

    def find_candidates(self) -> set[int]:
        return {index for index, _, _ in self.scan_triggers()} | self.user_pattern_candidates

    def _get_value_indices(self, offsets: int | list[int] | Array) -> Array:
        return np.asarray(self.offsets.searchsorted(offsets, "right") - 1)


class ScannedAttributes:
    """The attribute values of a batch, with the traits of their keys."""

    def __init__(self, scrubber: Scrubber, batch: Batch) -> None:
        self._scrubber, self._batch = scrubber, batch
        self._keys = [scrubber.keys(name) for name in batch.key_names]
        self._codes = batch.key_codes.data
        self.values = ScannedStrings(scrubber, batch.values)

    def find_untriggered_candidates(self) -> set[int]:
        """Return the indices of values with a sensitive key, and of bytes values, whose base64 the triggers cannot
        match.
        """
        is_candidate = self._batch.types == BYTES
        is_sensitive_key = [bool(key.is_secret or key.keyword_sets) for key in self._keys]
        if any(is_sensitive_key):
            is_candidate |= np.array(is_sensitive_key)[self._batch.key_codes]
        return set(np.flatnonzero(is_candidate).tolist())

    def get_key_traits(self, index: int) -> KeyTraits:
        return self._keys[self._codes[index]]

    def scrub_value(self, index: int, state: ScrubState) -> str:
        text, key, type_ = self.values[index], self.get_key_traits(index), self._batch.types[index]
        if type_ in (STRING, JSON):
            return self._scrubber.scrub_text(text, key, state)
        if type_ == BYTES:
            return self._scrubber.scrub_base64(text, key, state)
        return self._scrubber.scrub_number(text, key, state) if type_ == INT else text


def scrub_labels(
    scrubber: Scrubber, batch: Batch, replace: ReplaceFunction
) -> Iterator[tuple[str, int, str, set[str], Array]]:
    """Yield the column, code, scrubbed text, classes and rows of each name, source or key that has a detection."""
    columns = {
        "name": batch.get_column("name"),
        "source": batch.get_column("source"),
        "key": arrays.combine_chunks(batch.attrs["key"]),
    }
    for name, column in columns.items():
        texts = ScannedStrings(scrubber, column.dictionary)
        codes = order = None
        for code in texts.find_candidates():
            state, text = ScrubState(replace), texts[code]
            scrubbed = scrubber.scrub_key(text, state) if name == "key" else scrubber.scrub_text(text, NO_KEY, state)
            if not state.detected_classes:
                continue
            if codes is None or order is None:
                order = np.argsort(np.asarray(column.indices), kind="stable")
                codes = np.asarray(column.indices)[order]
            positions = order[slice(*codes.searchsorted(np.array([code, code + 1], codes.dtype)))]
            yield (
                name,
                code,
                scrubbed,
                state.detected_classes,
                batch.attr_rows[positions] if name == "key" else positions,
            )
