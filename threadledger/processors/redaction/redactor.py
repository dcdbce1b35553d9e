"""Apply the redaction rules to a batch before it is written to the spool."""

import json
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from threadledger.processors import dialects
from threadledger.processors.derivation import attribute_parts
from threadledger.processors.derivation.fingerprint import FINGERPRINT, REDACTED, compute_fingerprint
from threadledger.processors.derivation.span_fields import AttributeMapping
from threadledger.processors.redaction.classification import find_personal_data
from threadledger.processors.redaction.prefilter import ScannedAttributes, scrub_labels
from threadledger.processors.redaction.related_values import (
    find_chunk_fragments,
    find_unnamed_arguments,
    get_prefix_scanner,
)
from threadledger.processors.redaction.replacements import Replacer
from threadledger.processors.redaction.rules import CONTENT, CREDENTIAL, RedactionRules
from threadledger.processors.redaction.scrubber import Detection, Scrubber, ScrubState, replace_detections
from threadledger.processors.redaction.sensitive_keys import NO_KEY, KeyTraits
from threadledger.records import arrays
from threadledger.records.arrays import Array
from threadledger.records.batch import Batch, build_attribute_table
from threadledger.records.packing import Part, assign_parts
from threadledger.records.record import INT, JSON, STRING, to_nested_value

RemovedClasses = defaultdict[int, set[str]]
"""The classes that were removed from each changed row."""

_JOIN_KEY_TRAITS = KeyTraits(is_join_key=True)
_JOIN_KEYS = [
    key
    for field_name in ("thread", "user", "response_id", "tool_call_id")
    for key in dialects.FIELD_KEYS[field_name]
    if not key.startswith("@")
]


class Redactor:
    """Applies one version of the rules. Thread-safe.

    `key` is the secret for pseudonyms and fingerprints. `mapping` names the user's thread and user attributes, whose
    values must remain distinct.
    """

    def __init__(self, rules: RedactionRules, key: bytes, mapping: AttributeMapping | None = None) -> None:
        self.rules = rules
        self._version = rules.version
        self._key = key
        self._mapping = mapping or AttributeMapping()
        self._replace = Replacer(rules, key)
        self._blocked_classes = {name for name, action in rules.actions.items() if action == "block"}
        removed_classes = {name for name, action in rules.actions.items() if action not in ("ignore", "classify")}
        user_join_keys = (*self._mapping.thread_attributes, *self._mapping.user_attributes)
        self._scrubber = Scrubber(rules, removed_classes, (*user_join_keys, *_JOIN_KEYS))
        get_prefix_scanner()  # compiled here and not during the first request

    def redact(self, batch: Batch) -> Batch:
        """Return the redacted rows in the same order, with the rules version in the `redaction` column."""
        removed_classes: RemovedClasses = defaultdict(set)
        redacted = self._scrub_values(batch, removed_classes)
        redacted = self._scrub_labels(redacted, removed_classes)
        if not self.rules.keep_content:
            redacted = self._drop_content(redacted, np.ones(len(batch), bool), removed_classes)
        elif blocked_rows := [row for row, names in removed_classes.items() if names & self._blocked_classes]:
            redacted = self._drop_content(redacted, _build_mask(len(batch), blocked_rows), removed_classes)
        if removed_classes:
            redacted = redacted.with_attrs(*self._build_redaction_metadata(batch, removed_classes))
        return redacted.with_columns(redaction=self._version)

    def redact_value(self, value: Any) -> Any:
        """Redact a JSON-like `value`. Return `value` itself if it contains no class to remove."""
        state = ScrubState(self._replace)
        if isinstance(value, bytes):
            return self._scrubber.scrub_bytes(value, NO_KEY, state)
        # Scrub the serialized form, because context such as the keyword "card" determines the class of a value.
        redacted_json = self._scrubber.scrub_text(
            json.dumps(value, ensure_ascii=False, default=to_nested_value), NO_KEY, state
        )
        return json.loads(redacted_json) if state.detected_classes else value

    def redact_id(self, id_: str) -> str:
        """Return a thread or user id as these rules store it."""
        return self._scrubber.scrub_text(id_, _JOIN_KEY_TRAITS, ScrubState(self._replace))

    def get_stored_id_variants(self, id_: str) -> set[str]:
        """Return the id as sent, as these rules store it, and as earlier rules may have stored it: fully hashed."""
        return {id_, self.redact_id(id_), *(self._replace(name, id_, _JOIN_KEY_TRAITS) for name in self.rules.actions)}

    def _scrub_values(self, batch: Batch, removed_classes: RemovedClasses) -> Batch:
        attributes = ScannedAttributes(self._scrubber, batch)
        replacements: dict[int, str] = {}
        removed_values: set[str] = set()

        def replace_and_collect(name: str, text: str, key: KeyTraits) -> str:
            if name == CREDENTIAL:
                removed_values.add(text)
            return self._replace(name, text, key)

        fragments: defaultdict[int, list[Detection]] = defaultdict(list)
        for index, start, end in find_chunk_fragments(batch, self._scrubber.find_credentials):
            if not self._scrubber.is_allowed(attributes.values[index][start:end]):
                fragments[index].append((start, end, CREDENTIAL))
        for index in sorted(
            attributes.values.find_candidates() | attributes.find_untriggered_candidates() | fragments.keys()
        ):
            state = ScrubState(replace_and_collect)
            if index in fragments:
                text = replace_detections(attributes.values[index], fragments[index], NO_KEY, state)
                scrubbed_text = self._scrubber.scrub_text(text, attributes.get_key_traits(index), state)
            else:
                scrubbed_text = attributes.scrub_value(index, state)
            if state.detected_classes:
                replacements[index] = scrubbed_text
                removed_classes[int(batch.attr_rows[index])] |= state.detected_classes
        for index, value, name in find_unnamed_arguments(batch, self._scrubber.keys, removed_values):
            if name in self._scrubber.classes and not self._scrubber.is_allowed(value):
                replacements[index] = self._replace(name, value, NO_KEY)
                removed_classes[int(batch.attr_rows[index])].add(name)
        if not replacements:
            return batch
        mask = _build_mask(len(batch.types), list(replacements))
        types = np.where(mask & (batch.types == INT), np.uint8(STRING), batch.types)
        values = _replace_elements(batch.values, replacements)  # concatenated when the redaction metadata is added
        return Batch(
            batch.rows, build_attribute_table(batch.attr_rows, arrays.combine_chunks(batch.attrs["key"]), types, values)
        )

    def _scrub_labels(self, batch: Batch, removed_classes: RemovedClasses) -> Batch:
        replacements: defaultdict[str, dict[int, str]] = defaultdict(dict)
        for column, code, scrubbed_text, names, rows in scrub_labels(self._scrubber, batch, self._replace):
            replacements[column][code] = scrubbed_text
            for row in rows.tolist():
                removed_classes[row] |= names
        for column, texts in replacements.items():
            original_labels = arrays.combine_chunks((batch.attrs if column == "key" else batch.rows)[column])
            # scrubbing can make two labels equal
            distinct = _replace_elements(original_labels.dictionary, texts).combine_chunks().dictionary_encode()
            labels = arrays.build_labels(
                np.asarray(distinct.indices)[np.asarray(original_labels.indices)], distinct.dictionary
            )
            if column == "key":
                batch = Batch(batch.rows, build_attribute_table(batch.attr_rows, labels, batch.types, batch.values))
            else:
                batch = batch.with_columns(**{column: labels})
        return batch

    def _drop_content(self, batch: Batch, row_mask: Array, removed_classes: RemovedClasses) -> Batch:
        """Drop the content of the rows in `row_mask`, after extracting usage and ids and classifying personal data."""
        row_indices = np.flatnonzero(row_mask).tolist()
        for row, names in find_personal_data(batch.filter(row_mask), self.rules).items():
            removed_classes[row_indices[row]] |= names
        batch = attribute_parts.add_lifted_attributes(batch)
        is_content = assign_parts(batch, partial(attribute_parts.get_part, mapping=self._mapping)) == Part.CONTENT
        is_dropped = is_content & row_mask[batch.attr_rows]
        for row in np.unique(batch.attr_rows[is_dropped]).tolist():
            removed_classes[row].add(CONTENT)
        return batch.filter_attrs(~is_dropped)

    def _build_redaction_metadata(self, original: Batch, removed_classes: RemovedClasses) -> tuple[pa.Table, pa.Table]:
        rows = sorted(removed_classes)
        classes = [orjson.dumps(sorted(removed_classes[row])).decode() for row in rows]
        digests = [
            compute_fingerprint(record, self._key)
            for record in original.filter(_build_mask(len(original), rows)).to_records()
        ]
        return build_attribute_table(rows, REDACTED, JSON, classes), build_attribute_table(
            rows, FINGERPRINT, STRING, digests
        )


def _build_mask(length: int, indices: list[int]) -> Array:
    mask = np.zeros(length, bool)
    mask[indices] = True
    return mask


def _replace_elements(array: pa.Array, texts: dict[int, str]) -> pa.ChunkedArray:
    """Return chunks that share the memory of `array`, so that the caller copies it only once."""
    indexes = sorted(texts)
    replacements = pa.array([texts[index] for index in indexes], array.type)
    chunks, position = [], 0
    for replacement_index, index in enumerate(indexes):
        chunks += [array.slice(position, index - position), replacements.slice(replacement_index, 1)]
        position = index + 1
    return pa.chunked_array([*chunks, array.slice(position)])
