"""Determine the data classes that each record contains, or contained before redaction."""

from collections import defaultdict
from functools import lru_cache

import numpy as np
import orjson
import polars as pl

from threadledger.processors.derivation.fingerprint import REDACTED
from threadledger.processors.redaction.prefilter import ScannedAttributes, scrub_labels
from threadledger.processors.redaction.rules import CONTENT, CREDENTIAL, PAYMENT_CARD, RedactionRules
from threadledger.processors.redaction.scrubber import Scrubber, ScrubState
from threadledger.processors.redaction.sensitive_keys import KeyTraits
from threadledger.records.batch import Batch

# The size of the window around a trigger match that is sufficient to confirm it.
_WINDOW_BEFORE_BYTES, _WINDOW_AFTER_BYTES = 136, 72


def classify_records(batch: Batch, rules: RedactionRules) -> pl.Series:
    """Return the sorted, comma-separated data classes of each row, including those that redaction removed."""
    classes_by_row = find_personal_data(batch, rules)
    if REDACTED in batch.keys:
        positions = batch.positions[REDACTED]
        json_lists = batch.values.take(positions).to_pylist()
        removed_classes = {text: set(orjson.loads(text)) - {CONTENT} for text in set(json_lists)}
        for row, text in zip(batch.attr_rows[positions].tolist(), json_lists, strict=True):
            classes_by_row[row] |= removed_classes[text]
    labels = {"": 0}
    codes = np.zeros(len(batch), np.uint32)
    codes[list(classes_by_row)] = [
        labels.setdefault(",".join(sorted(names)), len(labels)) for names in classes_by_row.values()
    ]
    return pl.Series("data_classes", list(labels)).gather(pl.Series(codes))


def find_personal_data(batch: Batch, rules: RedactionRules) -> defaultdict[int, set[str]]:
    """Return the classes of personal data that each row currently contains."""
    classes_by_row: defaultdict[int, set[str]] = defaultdict(set)
    scrubber = get_classifying_scrubber(rules)
    if not scrubber.classes or not len(batch):
        return classes_by_row
    for _, _, _, names, rows in scrub_labels(scrubber, batch, _keep_text):
        for row in rows.tolist():
            classes_by_row[row] |= names

    attributes = ScannedAttributes(scrubber, batch)
    unconfirmed_indices = attributes.find_untriggered_candidates() | attributes.values.user_pattern_candidates
    attribute_rows, value_offsets = batch.attr_rows.data, attributes.values.offsets.data
    confirmation_cache: dict[tuple[int, bytes, int, bool], bool] = {}  # each model call repeats the history before it
    for index, group, offset in attributes.values.scan_triggers():
        detector = scrubber.built_in_detectors[group] if group < len(scrubber.built_in_detectors) else None
        if detector and detector.name in classes_by_row.get(attribute_rows[index], ()):
            continue
        start = max(value_offsets[index], offset - _WINDOW_BEFORE_BYTES)
        window = attributes.values.data[start : min(value_offsets[index + 1], offset + _WINDOW_AFTER_BYTES)].tobytes()
        if not detector or b"\\u" in window:
            unconfirmed_indices.add(index)
            continue
        if detector.keywords:
            # The trigger for "tel" also matches "hotel". A word can start after an escaped form feed or backspace.
            if (
                detector.keywords.keyword_pattern.search(window.decode("latin-1"))
                or b"\\f" in window
                or b"\\b" in window
            ):
                unconfirmed_indices.add(index)
            continue
        key = attributes.get_key_traits(index)
        cache_key = (group, window, offset - start, key.is_version)
        if cache_key not in confirmation_cache:
            match_offset = len(window[: offset - start].decode(errors="ignore"))
            spans = scrubber.find_spans(detector, window.decode(errors="ignore"), key)
            confirmation_cache[cache_key] = any(first <= match_offset <= last for first, last in spans)
        if confirmation_cache[cache_key]:
            classes_by_row[attribute_rows[index]].add(detector.name)

    for index in unconfirmed_indices:
        attributes.scrub_value(index, state := ScrubState(_keep_text))
        if state.detected_classes:
            classes_by_row[attribute_rows[index]] |= state.detected_classes
    return classes_by_row


def _keep_text(_name: str, text: str, _key: KeyTraits) -> str:
    return text


@lru_cache(maxsize=16)
def get_classifying_scrubber(rules: RedactionRules) -> Scrubber:
    """Return a scrubber for classification.

    It skips secrets, which were redacted on ingest and listed in the record.
    """
    classes = {name for name, action in rules.actions.items() if action != "ignore"} - {CREDENTIAL}
    return Scrubber(rules, classes if rules.payment_card == "classify" else classes - {PAYMENT_CARD})
