"""The time by which retention measures age. Expiry is irreversible, so the wall clock alone cannot bring it forward."""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from pydantic import BaseModel

from threadledger.common.component import PeriodicComponent
from threadledger.common.state_file import LEDGER_DIRECTORY, StateFile
from threadledger.common.timestamps import ns_to_datetime
from threadledger.errors import BadInput, ConflictError

CLOCK_FILE = f"{LEDGER_DIRECTORY}/retention-clock.json"
DAY_NS = 86_400 * 10**9

_MAX_UNCONFIRMED_GAP_NS = DAY_NS
_CATCH_UP_RATE = 1.1
_SAMPLES_PER_PERIOD = 24


class _Sample(BaseModel):
    """The records from `heads` on, by log id, were stored after `time_ns`, regardless of their `received`."""

    time_ns: int
    heads: dict[str, int]


class _ClockState(BaseModel):
    time_ns: int | None = None
    samples: dict[str, list[_Sample]] = {}
    """By the part that expires, oldest first."""


@dataclass(frozen=True)
class RetentionCutoff:
    """A record is old enough if it arrived before `time_ns` and its sequence number is below its log's `end_seqs`."""

    time_ns: int
    end_seqs: Mapping[str, int]


class RetentionClock(PeriodicComponent):
    """Advances with monotonic time, and catches up with a wall clock that is ahead at `_CATCH_UP_RATE` at most."""

    def __init__(self, data_directory: Path, confirm_date: str | None) -> None:
        super().__init__("retentionclock", interval_seconds=60.0)
        self._lock = threading.Lock()
        self._file = StateFile(data_directory / CLOCK_FILE, _ClockState)
        self._monotonic_ns, wall_ns = time.monotonic_ns(), time.time_ns()
        try:
            is_confirmed = confirm_date and date.fromisoformat(confirm_date) == ns_to_datetime(wall_ns).date()
        except ValueError:
            raise BadInput(f"--confirm-date takes a date as YYYY-MM-DD, not {confirm_date!r}") from None
        self._time_ns = self._file.value.time_ns or wall_ns
        if is_confirmed or wall_ns - self._time_ns <= _MAX_UNCONFIRMED_GAP_NS:
            self._time_ns = max(self._time_ns, wall_ns)

    def run_once(self) -> None:
        with self._lock:
            lag_ns = self._advance_time() - self._time_ns
        if lag_ns > _MAX_UNCONFIRMED_GAP_NS:
            raise ConflictError(
                f"the system clock is {lag_ns / DAY_NS:.1f} days ahead of the time that this store has measured, after"
                " a clock step or downtime, so records expire that much later. Correct the clock, or if it is right,"
                " restart with `--confirm-date YYYY-MM-DD` and today's date in UTC"
            )

    def compute_cutoff(self, part: str, period_ns: int, end_offsets: Mapping[str, int]) -> RetentionCutoff:
        """Return the cutoff for `part`. `end_offsets` has the current length of each log."""
        heads = dict(end_offsets)
        with self._lock:
            wall_ns, state = self._advance_time(), self._file.value
            samples = [sample for sample in state.samples.get(part, ()) if sample.time_ns > self._time_ns - period_ns]
            end_seqs = samples[0].heads if samples else heads
            if not samples or self._time_ns - samples[-1].time_ns >= period_ns // _SAMPLES_PER_PERIOD:
                samples.append(_Sample(time_ns=self._time_ns, heads=heads))
            state.samples[part] = samples
            self._save_state()
            return RetentionCutoff(min(wall_ns, self._time_ns) - period_ns, end_seqs)

    def _advance_time(self) -> int:
        """Advance `_time_ns`, and return the wall clock's time."""
        monotonic_ns, wall_ns = time.monotonic_ns(), time.time_ns()
        elapsed_ns, self._monotonic_ns = monotonic_ns - self._monotonic_ns, monotonic_ns
        self._time_ns += max(elapsed_ns, min(wall_ns - self._time_ns, int(elapsed_ns * _CATCH_UP_RATE)))
        return wall_ns

    def _save_state(self) -> None:
        self._file.value.time_ns = self._time_ns
        self._file.save()
