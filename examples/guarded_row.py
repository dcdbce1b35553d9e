"""Guard one row of a SQL database with the write-gate.

    python examples/guarded_row.py forecast.db emea 1880000

It proposes the write, waits for a finance reviewer, and commits only if the row still has the reviewed value.
docs/write-gate.md has the commands that start the server with examples/forecast-policy.yaml and create the keys.
"""

import argparse
import sqlite3
import sys
from contextlib import closing

from threadledger_sdk.gate import Gate, Refused


def read_amount(db: sqlite3.Connection, region: str) -> int:
    # On PostgreSQL or MySQL, add FOR UPDATE: the row must stay locked from this read until the commit.
    row = db.execute("SELECT amount FROM forecast WHERE region = ?", (region,)).fetchone()
    return row[0] if row else sys.exit(f"there is no forecast for {region!r}")


def set_forecast(gate: Gate, db: sqlite3.Connection, region: str, amount: int) -> int:
    # Entering the block waits for the decision, with no transaction open. Leaving it records the outcome.
    with gate.write("set_forecast", target=f"forecast/{region}", before=read_amount(db, region), after=amount) as write:
        db.execute("BEGIN IMMEDIATE")  # SQLite's lock against other writers
        with db:  # commits, or rolls back if the claim is refused
            write.claim(read_amount(db, region))
            db.execute("UPDATE forecast SET amount = ? WHERE region = ?", (write.after, region))
    return write.after


def main() -> None:
    parser = argparse.ArgumentParser(description="Change a forecast once finance has approved.")
    parser.add_argument("database", help="a SQLite file; created if it does not exist")
    parser.add_argument("region")
    parser.add_argument("amount", type=int)
    options = parser.parse_args()

    gate = Gate(agent="forecaster", thread_id=f"forecast-{options.region}")
    with closing(sqlite3.connect(options.database, isolation_level=None)) as db:
        db.execute("CREATE TABLE IF NOT EXISTS forecast (region TEXT PRIMARY KEY, amount INTEGER NOT NULL) STRICT")
        db.execute("INSERT OR IGNORE INTO forecast VALUES ('emea', 1240000)")
        print(
            f"proposing {read_amount(db, options.region):,} -> {options.amount:,}; waiting for a decision", flush=True
        )
        try:
            print(f"committed {set_forecast(gate, db, options.region, options.amount):,}")
        except Refused as refusal:
            sys.exit(f"{refusal}\nthe current amount is {read_amount(db, options.region):,}")


if __name__ == "__main__":
    main()
