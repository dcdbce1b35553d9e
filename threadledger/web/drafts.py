"""Votes that were submitted without a valid session. They refill the form after sign-in, and are never cast."""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass

DRAFT_TTL_SECONDS = 3600
MAX_TOTAL_CHARACTERS = 8 << 20
MAX_DRAFT_COUNT = 1000


@dataclass(frozen=True)
class _Draft:
    form: dict[str, str]
    expires_at: float
    character_count: int


class DraftStore:
    """Forms by session id and page path. They stay in memory, because they are not redacted."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._drafts: OrderedDict[tuple[str, str], _Draft] = OrderedDict()

    def save_form(self, session_id: str, path: str, form: dict[str, str]) -> None:
        """Evict the oldest drafts beyond the limits, since the caller is not authenticated."""
        character_count = len(session_id) + len(path) + sum(len(name) + len(value) for name, value in form.items())
        with self._lock:
            self._drafts[session_id, path] = _Draft(form, time.monotonic() + DRAFT_TTL_SECONDS, character_count)
            self._drafts.move_to_end((session_id, path))
            total_characters = sum(draft.character_count for draft in self._drafts.values())
            while total_characters > MAX_TOTAL_CHARACTERS or len(self._drafts) > MAX_DRAFT_COUNT:
                total_characters -= self._drafts.popitem(last=False)[1].character_count

    def get_form(self, session_id: str, path: str) -> dict[str, str]:
        draft = self._drafts.get((session_id, path))
        return draft.form if draft and time.monotonic() < draft.expires_at else {}

    def delete_form(self, session_id: str, path: str) -> None:
        with self._lock:
            self._drafts.pop((session_id, path), None)

    def transfer_forms(self, old_session_id: str, new_session_id: str) -> None:
        """Move the drafts to the session id that replaces `old_session_id` at sign-in."""
        with self._lock:
            for session_id, path in [key for key in self._drafts if key[0] == old_session_id]:
                self._drafts[new_session_id, path] = self._drafts.pop((session_id, path))
