"""The SQL forms of the functions in `proposal_state` that compare a deadline with the time of reading."""

from threadledger.processors.derivation.proposal_state import OPEN, State


def build_effective_state_sql(recorded_state: str, expires_ns: str, now_ns: str) -> str:
    """Return `get_effective_state` as ClickHouse SQL over three expressions."""
    open_states = ", ".join(f"'{state}'" for state in OPEN)
    is_expired = f"{recorded_state} IN ({open_states}) AND {expires_ns} BETWEEN 1 AND {now_ns}"
    return f"if({is_expired}, '{State.EXPIRED}', {recorded_state})"


def build_thread_state_sql(table_alias: str, now_ns: str) -> str:
    """Return `get_thread_state` as ClickHouse SQL."""
    is_waiting, is_running = (f"{now_ns} < {table_alias}.{state}_until_ns" for state in ("waiting", "running"))
    return f"if({is_waiting}, 'waiting', if({is_running}, 'running', {table_alias}.state))"
