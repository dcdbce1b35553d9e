"""Scrub one value: free text, JSON, or JSON nested in JSON strings."""

import base64
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from threadledger.processors.redaction import (
    argument_lists,
    assignments,
    base64_text,
    chunks,
    commands,
    config_files,
    credentials,
    kubernetes,
    pii,
    private_keys,
    url_encoded,
)
from threadledger.processors.redaction.detector import Detector, MatchSpans
from threadledger.processors.redaction.json_text import JsonText
from threadledger.processors.redaction.normalization import ANSI_TRIGGERS, Level, NormalizedText
from threadledger.processors.redaction.rules import CREDENTIAL, PAYMENT_CARD, RedactionRules, compile_pattern
from threadledger.processors.redaction.scanner import get_scanner
from threadledger.processors.redaction.sensitive_keys import NO_KEY, KeyClassifier, KeyTraits
from threadledger.processors.redaction.user_patterns import UserPatterns
from threadledger.records.record import BYTES_KEY

# JSON that is nested in strings deeper than this is searched as unstructured text.
MAX_STRING_DEPTH = 12

# Detectors search this far on each side of a trigger match, and further if a match is within the margin of an edge.
_WINDOW_RADIUS, _WINDOW_MARGIN = 4096, 1024

_CREDENTIAL_DETECTORS = (
    *credentials.DETECTORS,
    private_keys.DETECTOR,
    private_keys.HEX_DUMP_DETECTOR,
    *commands.DETECTORS,
    *kubernetes.DETECTORS,
)
_TOKEN_LITERALS = [literal for prefix in credentials.TOKEN_PREFIXES for literal in credentials.expand_prefix(prefix)]

# Encodings that hide data from the triggers.
_ENCODING_TRIGGERS = (r"\\u00[2-7][0-9a-fA-F]", f'{BYTES_KEY}"')
# Keys that derivation reads. A broad user pattern must not rewrite them.
_STRUCTURAL_KEY = re.compile(r"(?:@|gen_ai\.|threadledger\.)[a-z_.]+|name|time|attributes|resource|scope|version")
_NAME = re.compile(r"[\w./:@-]{1,100}")

ReplaceFunction = Callable[[str, str, KeyTraits], str]
"""Maps a data class, the matched text and its key to the replacement text."""

Edit = tuple[int, int, str]

Detection = tuple[int, int, str]
"""The start, the end and the class of a match."""


@dataclass
class ScrubState:
    """The replacement function for one value, and the data classes detected in it."""

    replace: ReplaceFunction
    detected_classes: set[str] = field(default_factory=set)

    def replace_match(self, data_class: str, text: str, key: KeyTraits) -> str:
        self.detected_classes.add(data_class)
        return self.replace(data_class, text, key)


class Scrubber:
    """Finds and replaces the data of `classes` in a value."""

    def __init__(self, rules: RedactionRules, classes: Collection[str], join_keys: Iterable[str] = ()) -> None:
        self.classes = classes
        self.built_in_detectors = [
            detector for detector in (*_CREDENTIAL_DETECTORS, *pii.DETECTORS) if detector.name in classes
        ]
        self.keys = KeyClassifier(
            rules.secret_keys,
            join_keys,
            [detector.keywords for detector in self.built_in_detectors if detector.keywords],
        )
        self.user_patterns = UserPatterns([pattern for pattern in rules.patterns if pattern.name in classes])
        self._allow_patterns = [compile_pattern(pattern) for pattern in rules.allow]
        keyed_classes = [name for name in (CREDENTIAL, PAYMENT_CARD) if name in classes]
        self._assignment_detectors = [
            assignments.build_detector(name, self.keys, rules.secret_keys) for name in keyed_classes
        ]
        self.built_in_detectors += [
            url_encoded.build_detector(name, [*self.built_in_detectors, *self._assignment_detectors])
            for name in keyed_classes
        ]
        key_pattern, argument_detector = (
            assignments.build_key_pattern(rules.secret_keys),
            argument_lists.build_detector(self.keys),
        )
        if CREDENTIAL in classes:
            self.built_in_detectors += [*config_files.build_detectors(self.keys, key_pattern), argument_detector]
            user_keys = [variant for name in rules.secret_keys if len(name) > 3 for variant in (name, name.upper())]
            self.built_in_detectors.append(
                base64_text.build_detector(self.find_credentials, [*_TOKEN_LITERALS, *user_keys])
            )

        groups = [
            detector.keywords.triggers if detector.keywords else detector.triggers
            for detector in self.built_in_detectors
        ]
        # A match in `_unlocated_group` does not identify the JSON string that contains the data.
        self._sensitive_key_group, self._unlocated_group = len(groups), len(groups) + 1
        if keyed_classes:
            groups += [
                assignments.build_triggers(rules.secret_keys),
                (*_ENCODING_TRIGGERS, *assignments.build_pair_triggers(rules.secret_keys)),
            ]
        else:
            groups += [(), _ENCODING_TRIGGERS]
        self._ansi_group, self._chunk_group, self._secret_json_group = range(len(groups), len(groups) + 3)
        self._argument_group, self._name_member_group = len(groups) + 3, len(groups) + 4
        if CREDENTIAL in classes:
            groups += [ANSI_TRIGGERS, chunks.TRIGGERS, (kubernetes.JSON_TRIGGER,)]
            groups += [argument_detector.triggers, (config_files.build_name_member_trigger(key_pattern),)]
        self.scanner = get_scanner(tuple(groups))
        if rules.secret_keys:  # an error must surface while the policy loads, not during a request
            self.scanner.wait_until_compiled()

    def scrub_text(self, text: str, key: KeyTraits, state: ScrubState, depth: int = 0) -> str:
        document = JsonText.from_text(text) if key.is_secret else None
        is_container = document and not text.lstrip().startswith('"') and text.rstrip().endswith(("]", "}"))
        if not is_container and self._is_secret(text, key):
            return state.replace_match(key.secret_class, text, key)

        groups, offsets = self._scan_triggers(text)
        if (edited := self._replace_across_strings(text, groups, state)) != text:
            text, document = edited, document and JsonText.from_text(edited)
            groups, offsets = self._scan_triggers(text)
        has_user_match = bool(self.user_patterns.detectors) and self.user_patterns.might_match(text)
        if not (groups or has_user_match or key.keyword_sets or document):
            return text
        matched_groups = set(groups)
        document = (document or JsonText.from_text(text)) if depth < MAX_STRING_DEPTH else None
        if document is None:
            detections = self._detect_in_text(text, key, groups, offsets)
            if has_user_match and not (key.is_accounting and _NAME.fullmatch(text)):
                detections += self._run_detectors(text, key, self.user_patterns.detectors)
            return replace_detections(text, detections, key, state)
        has_keywords = key.keyword_sets or any(detector.keywords for detector in self._select_detectors(matched_groups))
        needs_full_scan = has_user_match or key.is_secret or self._unlocated_group in matched_groups or has_keywords
        return _apply_edits(text, self._scrub_json(document, None if needs_full_scan else offsets, key, state, depth))

    def scrub_key(self, text: str, state: ScrubState, depth: int = 0) -> str:
        """Scrub an attribute key or member name. Keys get pseudonyms, so that distinct keys remain distinct."""
        traits = self.keys(text)
        is_structural = traits.is_accounting or traits.is_join_key or bool(_STRUCTURAL_KEY.fullmatch(text))
        return self.scrub_text(text, KeyTraits(is_join_key=True, is_accounting=is_structural), state, depth)

    def scrub_base64(self, text: str, key: KeyTraits, state: ScrubState, depth: int = 0) -> str:
        """Scrub a bytes value that is encoded as base64."""
        try:
            data = base64.b64decode(text, validate=True)
        except ValueError:
            return self.scrub_text(text, key, state, depth)
        scrubbed = self.scrub_bytes(data, key, state, depth)
        return text if scrubbed == data else base64.b64encode(scrubbed).decode()

    def scrub_number(self, text: str, key: KeyTraits, state: ScrubState) -> str:
        """Replace a number only if its key identifies it as a secret or a card number."""
        if not text.isdigit() or key.is_accounting:
            return text
        if len(text) > 2 and self._is_secret(text, key):
            return state.replace_match(key.secret_class, text, key)
        if key.is_card and PAYMENT_CARD in self.classes and pii.is_card_number(text) and not self.is_allowed(text):
            return state.replace_match(PAYMENT_CARD, text, key)
        return text

    def scrub_bytes(self, data: bytes, key: KeyTraits, state: ScrubState, depth: int = 0) -> bytes:
        """Scrub UTF-8 `data` as text.

        In other data, detect only credentials, because other classes would match by chance.
        """
        try:
            return self.scrub_text(data.decode(), key, state, depth).encode()
        except UnicodeError:
            text = data.decode("latin-1")
        if self._is_secret(base64.b64encode(data).decode(), key):
            return state.replace_match(key.secret_class, text, key).encode()
        matched_groups = set(self.scanner.scan(data)[0])
        detectors = [
            detector
            for group_index, detector in enumerate(self.built_in_detectors)
            if group_index in matched_groups and detector.name == CREDENTIAL
        ]
        return replace_detections(text, self._run_detectors(text, key, detectors), key, state).encode("latin-1")

    def is_allowed(self, text: str) -> bool:
        return any(pattern.fullmatch(text.encode(errors="replace").decode()) for pattern in self._allow_patterns)

    def find_spans(self, detector: Detector, text: str, key: KeyTraits) -> Iterator[tuple[int, int]]:
        """Yield the matches of `detector`, except those that `key`, missing context keywords or the `allow` list
        exclude.
        """
        keywords = detector.keywords
        if (keywords and key.is_id) or (key.is_version and detector.name == "ip_address"):
            return
        for start, end in detector.find_spans(text):
            if (
                not keywords or keywords in key.keyword_sets or keywords.is_near(text, start, end)
            ) and not self.is_allowed(text[start:end]):
                yield start, end

    def _is_secret(self, text: str, key: KeyTraits) -> bool:
        return bool(
            key.is_secret and key.secret_class in self.classes and key.is_secret(text) and not self.is_allowed(text)
        )

    def _scan_triggers(self, text: str) -> tuple[Sequence[int], Sequence[int]]:
        """Scan one byte for each character, so that the offsets of trigger matches are offsets in `text`."""
        return self.scanner.scan(text.encode("latin-1", "replace"))

    def _select_detectors(self, groups: Collection[int]) -> list[Detector]:
        detectors = [detector for group_index, detector in enumerate(self.built_in_detectors) if group_index in groups]
        return (
            detectors + self._assignment_detectors
            if self._sensitive_key_group in groups or self._unlocated_group in groups
            else detectors
        )

    def _replace_across_strings(self, text: str, groups: Collection[int], state: ScrubState) -> str:
        """Replace the credentials that no single string of a JSON `text` identifies."""
        spans: list[tuple[int, int]] = []
        if self._chunk_group in groups:
            spans += chunks.find_in_strings(text, self.find_credentials)
        if self._secret_json_group in groups and JsonText.from_text(text):
            spans += kubernetes.find_json_values(text)
        if (self._argument_group in groups or self._name_member_group in groups) and (
            document := JsonText.from_text(text)
        ):
            # Without apostrophes, only the quotes of `document` itself delimit strings.
            masked = document.masked.replace("'", "_")
            spans += argument_lists.find_in_json(self.keys, masked)
            spans += config_files.find_json_values_before_names(self.keys, masked)
        detections = [(start, end, CREDENTIAL) for start, end in spans if not self.is_allowed(text[start:end])]
        return replace_detections(text, detections, NO_KEY, state) if detections else text

    def find_credentials(self, text: str) -> MatchSpans:
        detections = self._detect_in_text(text, NO_KEY, *self._scan_triggers(text))
        return ((start, end) for start, end, name in detections if name == CREDENTIAL)

    def _detect_in_text(
        self, text: str, key: KeyTraits, groups: Sequence[int], offsets: Sequence[int]
    ) -> list[Detection]:
        """Search `text` only around the trigger matches, so that a chance match in an attachment is cheap."""
        if self._ansi_group in groups:
            normalized = NormalizedText(text)
            stripped = normalized.get_text(Level.NO_ANSI)
            detections = self._detect_in_windows(stripped, key, *self._scan_triggers(stripped))
            return [(*normalized.get_original_span(Level.NO_ANSI, start, end), name) for start, end, name in detections]
        return self._detect_in_windows(text, key, groups, offsets)

    def _detect_in_windows(
        self, text: str, key: KeyTraits, groups: Sequence[int], offsets: Sequence[int]
    ) -> list[Detection]:
        triggered = set(groups)
        is_short = len(text) <= 2 * _WINDOW_RADIUS
        full_text_detectors = [
            detector for detector in self._select_detectors(triggered) if is_short or detector.needs_full_text
        ]
        full_text_detectors += [
            detector for detector in self.built_in_detectors if detector.keywords in key.keyword_sets
        ]
        detections = self._run_detectors(text, key, full_text_detectors)
        searched_until = len(text) if is_short else 0
        for start, end in _merge_windows(offsets, len(text)):
            while end > searched_until:
                window = text[start:end]
                detectors = [
                    detector
                    for detector in self._select_detectors(set(self._scan_triggers(window)[0]))
                    if not detector.needs_full_text
                ]
                window_detections = self._run_detectors(window, key, detectors)
                if start and any(first < _WINDOW_MARGIN for first, _, _ in window_detections):
                    start = max(0, start - len(window))
                elif end < len(text) and any(last > len(window) - _WINDOW_MARGIN for _, last, _ in window_detections):
                    end = min(len(text), end + len(window))
                else:
                    detections += [(start + first, start + last, name) for first, last, name in window_detections]
                    searched_until = end
        return detections

    def _run_detectors(self, text: str, key: KeyTraits, detectors: Iterable[Detector]) -> list[Detection]:
        normalized = NormalizedText(text)
        return [
            (*normalized.get_original_span(detector.level, start, end), detector.name)
            for detector in detectors
            for start, end in self.find_spans(detector, normalized.get_text(detector.level), key)
            if start < end
        ]

    def _scrub_json(
        self, document: JsonText, offsets: Iterable[int] | None, key: KeyTraits, state: ScrubState, depth: int
    ) -> Iterator[Edit]:
        """Yield the edits for the members at `offsets`, or for all members if `offsets` is None."""
        tokens = document.iter_tokens(0)
        if offsets is None:
            for token, token_key in self._iter_scalars(document, tokens, key, scan_to_end=True):
                yield from self._scrub_scalar(document, token, token_key, state, depth)
            return
        visited_until = 0
        for start in document.find_string_starts(offsets):
            if start >= visited_until:
                name = document.find_key(start)
                first_key = key if name is None else self.keys(name).inherit_from(key)
                for token, token_key in self._iter_scalars(
                    document, document.iter_tokens(start), first_key, scan_to_end=False
                ):
                    visited_until = token.end()
                    yield from self._scrub_scalar(document, token, token_key, state, depth)

    def _iter_scalars(
        self, document: JsonText, tokens: Iterator[re.Match[str]], outer_key: KeyTraits, *, scan_to_end: bool
    ) -> Iterator[tuple[re.Match[str], KeyTraits]]:
        """Yield each key and scalar of one value or member, with the traits of its enclosing key."""
        parents: list[KeyTraits] = []
        key = outer_key
        for token in tokens:
            kind = token.lastgroup
            if kind == "open":
                parents.append(key)
            elif kind == "close":
                del parents[-1:]
            else:
                yield token, key
            if kind in ("key", "pair"):
                # In {"name": "password", "value": …} the name serves as the key.
                key = self.keys(document.decode_string(*token.span("scalar"))).inherit_from(
                    parents[-1] if parents else outer_key
                )
            elif parents:
                key = parents[-1]
            elif not scan_to_end:
                return

    def _scrub_scalar(
        self, document: JsonText, token: re.Match[str], key: KeyTraits, state: ScrubState, depth: int
    ) -> Iterator[Edit]:
        start, end = token.span("scalar")
        if document.text[start] != '"':
            original = document.text[start:end]
            scrubbed = self.scrub_number(original, key, state)
        else:
            original = document.decode_string(start, end)
            if token.lastgroup == "key":
                scrubbed = self.scrub_key(original, state, depth + 1)
            elif key.is_bytes:
                scrubbed = self.scrub_base64(original, key, state, depth + 1)
            else:
                scrubbed = self.scrub_text(
                    original, self._add_nearby_keywords(document.text, start, end, key), state, depth + 1
                )
        if scrubbed != original:
            yield start, end, document.encode_replacement(start, end, scrubbed)

    def _add_nearby_keywords(self, text: str, start: int, end: int, key: KeyTraits) -> KeyTraits:
        """Add the context keywords that are outside the string, as in {"brand": "visa", "number": "4…"}."""
        if not 9 < end - start < 40:
            return key
        nearby_keywords = {
            keywords
            for keywords in (detector.keywords for detector in self.built_in_detectors)
            if keywords and keywords.digit_pattern.search(text, start, end) and keywords.is_near(text, start, end)
        }
        return replace(key, keyword_sets=key.keyword_sets | nearby_keywords) if nearby_keywords else key


def _merge_windows(offsets: Iterable[int], text_length: int) -> list[tuple[int, int]]:
    """Return the disjoint spans that cover `_WINDOW_RADIUS` characters on each side of each offset."""
    windows: list[tuple[int, int]] = []
    for offset in sorted(offsets):
        start = max(0, offset - _WINDOW_RADIUS)
        if windows and start <= windows[-1][1]:
            start = windows.pop()[0]
        windows.append((start, min(text_length, offset + _WINDOW_RADIUS)))
    return windows


def replace_detections(text: str, detections: Iterable[Detection], key: KeyTraits, state: ScrubState) -> str:
    """Replace `detections` in `text`. Overlapping ones are merged, and the credential class takes precedence."""
    merged: list[Detection] = []
    for start, end, name in sorted(
        detections, key=lambda detection: (detection[0], -detection[1], detection[2] != CREDENTIAL, detection[2])
    ):
        state.detected_classes.add(name)
        if merged and start < merged[-1][1]:
            first, last, previous_class = merged[-1]
            merged[-1] = (first, max(last, end), name if name == CREDENTIAL else previous_class)
        else:
            merged.append((start, end, name))
    return _apply_edits(
        text, ((start, end, state.replace_match(name, text[start:end], key)) for start, end, name in merged)
    )


def _apply_edits(text: str, edits: Iterable[Edit]) -> str:
    segments, position = [], 0
    for start, end, replacement in edits:
        segments += [text[position:start], replacement]
        position = end
    return "".join([*segments, text[position:]])
