"""Verification detects edits made through SQL. The tables and columns under test are read from the schema."""

import contextlib
import dataclasses
import secrets
import time
from datetime import UTC, datetime

import httpx
import pytest

from tests.ledger import reference_verifier
from tests.ledger.sql_edits import build_changed_value
from tests.support import finding_scenarios, otlp
from tests.support.finding_scenarios import ThreadBuilder
from threadledger.common.settings import Settings
from threadledger.ledger.evidence import verifier as evidence_verifier
from threadledger.ledger.verification.report import VerificationScope
from threadledger.processors.derivation import config
from threadledger.records import leaf
from threadledger.records.attested.erasure import Expiry
from threadledger.runtime import server
from threadledger.storage.queries import deletions as deletion_queries
from threadledger.storage.queries import records
from threadledger.storage.schema.derived_tables import TABLE_COLUMNS

UNVERIFIED_TABLES = {
    "migrations": "records which migrations have run",
    "health": "has status samples for a dashboard, which are neither records nor derived from them",
    "coordinators": "is the coordinator lock",
    "volumes": "has the terms of sums in `threads`; tests/pipeline/materializer/test_volumes.py edits it",
}
# A row's version only decides which of its copies is read, and the one that is read is checked.
UNVERIFIED_COLUMNS = {(table, "version") for table in TABLE_COLUMNS}
UNVERIFIED_COLUMNS.add(("records", "near"))  # it only orders the rows on disk
UNVERIFIED_COLUMNS.add(("records", "size"))  # it only sets the read batch size
UNVERIFIED_COLUMNS.add(("traces", "needs"))  # it only schedules derivations; rows that missed one are detected
SCENARIO_COUNT = 20


class EditableStore:
    """An in-process store, so that its tables can be edited while it is open."""

    def __init__(self, app, url):
        self.app, self.store = app, app.core.client
        self.scenarios, self.midpoint_ns, self.size = [], 0, 0
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)

    def send(self, body, signal="traces"):
        headers = {"Content-Type": "application/x-protobuf"}
        self.http.post(f"/v1/{signal}", content=body, headers=headers).raise_for_status()

    def seal(self):
        self.app.core.pipeline.drain()
        self.app.sealing.sealer.seal()

    def verify(self, **request):
        return self.http.post("/api/v1/ledger/verify", json=request).raise_for_status().json()

    def list_violations(self, **request):
        report = self.verify(**request)
        assert report["intact"] == (not report["problems"])
        return report["problems"]

    def list_log_violations(self, **request):
        """Return the kind and seq range of each violation that is not about derived rows."""
        violations = self.list_violations(**request)
        return {(row["kind"], row["first_seq"], row["last_seq"]) for row in violations if row["kind"] != "derived"}

    def query_scalar(self, sql):
        return self.store.query_frame(sql).item(0, 0)

    def list_tables(self):
        sql = "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine != 'View'"
        return sorted(set(self.store.query_frame(sql)["name"]) - set(UNVERIFIED_TABLES))

    def get_column_types(self, table):
        sql = f"SELECT name, type FROM system.columns WHERE database = currentDatabase() AND table = '{table}'"
        return {
            name: column_type
            for name, column_type in self.store.query_frame(sql).rows()
            if (table, name) not in UNVERIFIED_COLUMNS
        }

    def build_numbered_query(self, table):
        """Return a subquery of the table's rows, with the row number `n`."""
        key = self.query_scalar(
            f"SELECT sorting_key FROM system.tables WHERE database = currentDatabase() AND name = '{table}'"
        )
        order, final = ("seq", "") if table == "records" else (key, "FINAL")
        return f"(SELECT *, toInt64(row_number() OVER (ORDER BY {order})) - 1 AS n FROM {table} {final})"

    @contextlib.contextmanager
    def edit_table(self, table, changes=None, where="1", extra=None):
        """Temporarily replace `table` by its rows that match `where`, with `changes` applied, plus `extra` rows."""
        rows = self.build_numbered_query(table)

        def build_select(values, condition):
            replaced = ", ".join(f"{value} AS `{name}`" for name, value in (values or {}).items())
            return f"SELECT * EXCEPT n {f'REPLACE ({replaced})' if replaced else ''} FROM {rows} AS t WHERE {condition}"

        forged = f"forged_{secrets.token_hex(4)}"
        selects = " UNION ALL ".join(build_select(*arguments) for arguments in filter(None, [(changes, where), extra]))
        self.store.execute(f"CREATE TABLE {forged} AS {table}")
        self.store.execute(f"INSERT INTO {forged} {selects}", settings={"prefer_column_name_to_alias": 1})
        self.store.execute(f"EXCHANGE TABLES {forged} AND {table}")
        try:
            yield
        finally:
            self.store.execute(f"EXCHANGE TABLES {forged} AND {table}")
            self.store.execute(f"DROP TABLE {forged}")


def build_scenario(number):
    scenario = ThreadBuilder(start_ns=(int(time.time()) // 3600 - number - 2) * 3600 * 10**9).add_run(
        attrs={"user.id": f"user-{number}"}
    )
    scenario.add_chat(
        1, tokens=(1000 + number, 100), attrs={"gen_ai.input.messages": '[{"role": "user", "content": "Refund me"}]'}
    )
    scenario.add_review("approve", 3).add_refund(5, 900)
    return scenario.add_log("gen_ai.agent.checkpointed", 6, {"gen_ai.agent.checkpoint.id": "first"})


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    """A store with rows in every table: approvals, several tiles and seals, an erasure and an expiry."""
    with server.open_data_directory(Settings(data_dir=tmp_path_factory.mktemp("tampering"))) as (app, url):
        store = EditableStore(app, url)
        app.active_policy.activate(finding_scenarios.POLICY, {"actor": "test"})
        store.scenarios = [build_scenario(number) for number in range(SCENARIO_COUNT)]
        finding_scenarios.send_records(store, [item for scenario in store.scenarios for item in scenario.items])
        store.seal()
        store.midpoint_ns = time.time_ns()
        for count in (220, 520):  # the second fills a tile with no seal in it
            root = otlp.build_agent_span(thread="long")
            store.send(otlp.encode_traces(root, *(otlp.build_span(parent=root) for _ in range(count))))
            store.seal()
        store.send(otlp.encode_logs(otlp.build_log("in no thread", body="hello")), "logs")
        store.send(otlp.encode_traces(otlp.build_chat_span({"gen_ai.input.messages": "secret"}, thread="erased")))
        store.send(otlp.encode_traces(*(otlp.build_span(thread="expired") for _ in range(3))))
        store.seal()
        end_seq, executor = app.core.spool.next_seq, app.erasure.deletion.executor
        with app.core.maintenance_lock, pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                deletion_queries, "wait_for_part_cleanup", lambda *_: None
            )  # no test here inspects files on disk
            for part, seq_range in (("content", (end_seq - 4, end_seq - 3)), ("record", (end_seq - 3, end_seq))):
                executor.append_record(
                    Expiry(reason="", cutoff_ns=0, removes=[part], records={app.core.log_id: [seq_range]})
                )
            executor.apply_deletions()
        store.size = app.core.spool.next_seq
        assert store.list_violations() == []
        yield store
        assert store.list_violations() == []


def test_every_record_column_is_sealed(ledger):
    columns = ledger.get_column_types("records")
    key_columns = ("log_id", "seq")  # editing these moves a record, so each is tested separately
    seq_by_column = {name: 300 + index for index, name in enumerate(columns) if name not in key_columns}
    changes = {
        name: f"if(n = {seq}, {build_changed_value(name, columns[name])}, `{name}`)"
        for name, seq in seq_by_column.items()
    }
    with ledger.edit_table("records", changes):
        assert ledger.list_log_violations() == {("changed", seq, seq) for seq in seq_by_column.values()}
    for name in key_columns:
        with ledger.edit_table("records", {name: f"if(n = 300, {build_changed_value(name, columns[name])}, {name})"}):
            assert ("removed", 300, 300) in ledger.list_log_violations()


def get_row_groups(ledger, table):
    """Return a column that violations name, and its values, so that one run can check many edits."""
    if table == "usage_hours":
        return "hour", [
            f"{datetime.fromtimestamp(scenario.start_ns / 1e9, UTC):%Y-%m-%d %H}:00" for scenario in ledger.scenarios
        ]
    return (
        ("thread_id", [scenario.id for scenario in ledger.scenarios])
        if "thread_id" in ledger.get_column_types(table)
        else (None, [])
    )


def find_first_rows(ledger, table, column, groups):
    rows = ledger.store.query_frame(
        f"SELECT toString({column}), min(n) FROM {ledger.build_numbered_query(table)} GROUP BY 1"
    ).rows()
    return [next(n for value, n in rows if value.startswith(group)) for group in groups]


def list_reported_groups(ledger, groups):
    violations = ledger.list_violations()
    return [
        group
        for group in groups
        if any(group == violation["thread_id"] or group in violation["message"] for violation in violations)
    ]


def test_every_other_column_is_verified(ledger):
    for table in set(ledger.list_tables()) - {"records"}:
        columns, (column, groups) = ledger.get_column_types(table), get_row_groups(ledger, table)
        assert ledger.query_scalar(f"SELECT count() FROM {table}") > 1, f"the fixture must put rows into {table}"
        rows = find_first_rows(ledger, table, column, groups[:-1]) if column else [1]
        for offset in range(0, len(columns), len(rows)):
            row_by_column = dict(zip(list(columns)[offset:], rows, strict=False))
            changes = {
                name: f"if(n = {n}, {build_changed_value(name, columns[name])}, `{name}`)"
                for name, n in row_by_column.items()
            }
            with ledger.edit_table(table, changes):
                is_detected = (
                    list_reported_groups(ledger, groups) == groups[: len(row_by_column)]
                    if column
                    else ledger.list_violations()
                )
                assert is_detected, (table, list(row_by_column))


def test_row_edits_are_detected_in_every_table(ledger):
    for table in ledger.list_tables():
        column, groups = get_row_groups(ledger, table)
        if column:
            deleted_row, copied_row, left_row, right_row = find_first_rows(ledger, table, column, groups[:4])
            left_value, right_value = (
                f"(SELECT {column} FROM {ledger.build_numbered_query(table)} WHERE n = {n})"
                for n in (left_row, right_row)
            )
            swap = {column: f"multiIf(n = {left_row}, {right_value}, n = {right_row}, {left_value}, {column})"}
            with ledger.edit_table(
                table, swap, f"n != {deleted_row}", extra=({"tenant": "'another'"}, f"n = {copied_row}")
            ):
                assert list_reported_groups(ledger, groups) == groups[:4], table
            edits = []
        else:
            name, column_type = list(ledger.get_column_types(table).items())[2 if table == "tree_hashes" else 1]
            low, high = (
                f"(SELECT {aggregate}({name}) FROM {ledger.build_numbered_query(table)})"
                for aggregate in ("min", "max")
            )
            moved = (
                {"log_id": "'another'"} if table == "progress" else {name: f"CAST({name} + 1000000, '{column_type}')"}
            )
            swap = {name: f"multiIf({name} = {low}, {high}, {name} = {high}, {low}, {name})"}
            edits = [{"where": "n != 1"}, {"extra": (moved, "n = 1")}, {"changes": swap}]
        for edit in [*edits, {"where": "0"}]:
            with ledger.edit_table(table, **edit):
                assert ledger.list_violations(), (table, edit)


def test_log_violation_kinds(ledger):
    last_seq = ledger.size - 1
    with ledger.edit_table("records", where="seq NOT BETWEEN 250 AND 260"):
        assert ledger.list_log_violations() == {("removed", 250, 260)}
    with ledger.edit_table("records", where=f"seq < {last_seq}", extra=(None, "seq = 7")):
        assert {("cut_off", last_seq, last_seq), ("inserted", 7, 7)} <= ledger.list_log_violations()
    with ledger.edit_table("records", extra=({"seq": 10**15}, "n = 7")):
        assert ledger.list_log_violations() == {("inserted", ledger.size, None)}
    with contextlib.ExitStack() as edits:
        for table in ("records", "seals", "tree_hashes", "absent_leaves"):
            edits.enter_context(ledger.edit_table(table, where="0"))
        assert ledger.list_log_violations() == {("vanished", None, None)}


def test_rollback_to_earlier_seal_is_detected(ledger):
    size = ledger.query_scalar("SELECT min(size) FROM seals WHERE size > 256")
    with ledger.edit_table("records", where=f"seq < {size}"), ledger.edit_table("seals", where=f"size <= {size}"):
        assert "cut_off" in {kind for kind, *_ in ledger.list_log_violations()}


def test_forged_leaf_is_detected_in_every_scope(ledger):
    thread_id = ledger.scenarios[0].id
    seq = ledger.query_scalar(f"SELECT seq FROM spans FINAL WHERE thread_id = '{thread_id}' AND model_calls > 0")
    with ledger.edit_table("records", {"content": f"if(seq = {seq}, replace(content, 'Refund', 'Thanks'), content)"}):
        forged = leaf.compute_leaf_hashes(records.select_packed(ledger.store, f"seq = {seq}"))[0].as_py().hex()
        with ledger.edit_table("records", {"leaf": f"if(seq = {seq}, toFixedString(unhex('{forged}'), 32), leaf)"}):
            for scope in ({}, {"thread_id": thread_id}, {"until": ledger.midpoint_ns / 1e9}):
                violations = ledger.list_log_violations(**scope)
                assert any(kind == "changed" and low <= seq <= high < low + 256 for kind, low, high in violations), (
                    violations
                )
            response = ledger.http.get(f"/api/v1/threads/{thread_id.replace('/', '%2F')}/evidence")
            assert response.status_code == 409, response.text


def test_forged_leaf_in_tile_without_seal(ledger):
    assert not ledger.query_scalar("SELECT count() FROM seals WHERE size BETWEEN 513 AND 768")
    with ledger.edit_table("records", {"name": "if(seq = 600, 'other', name)"}):
        forged = leaf.compute_leaf_hashes(records.select_packed(ledger.store, "seq = 600"))[0].as_py().hex()
        with ledger.edit_table("records", {"leaf": f"if(seq = 600, toFixedString(unhex('{forged}'), 32), leaf)"}):
            assert ledger.list_log_violations() == {("changed", 512, 767)}


def test_period_detects_inserted_row(ledger):
    opened = ledger.query_scalar("SELECT opened FROM threads FINAL WHERE thread_id = 'long'")
    with ledger.edit_table("approvals", extra=({"thread_id": "'long'", "opened": f"{opened}::UInt64"}, "n = 0")):
        [violation] = ledger.list_violations(since=ledger.midpoint_ns / 1e9)
        assert (violation["table"], violation["thread_id"]) == ("approvals", "long")


def test_unauthorized_erasure_is_detected(ledger):
    thread_id = ledger.scenarios[0].id
    seq = ledger.query_scalar(f"SELECT seq FROM spans FINAL WHERE thread_id = '{thread_id}' AND model_calls > 0")
    emptied = {"content": "''", "content_salt": "''", "content_digest": "unhex(hex(SHA256(content_salt || content)))"}
    with ledger.edit_table("records", {name: f"if(seq = {seq}, {value}, {name})" for name, value in emptied.items()}):
        assert (
            ledger.list_log_violations() == ledger.list_log_violations(thread_id=thread_id) == {("emptied", seq, seq)}
        )
        # Edit an unrelated deletion record so that it also lists this record.
        deletion_seq = ledger.size - 2
        with ledger.edit_table(
            "records",
            {"envelope": f"if(seq = {deletion_seq}, replace(envelope, '[[', '[[{seq},{seq + 1}],['), envelope)"},
        ):
            forged = (
                leaf.compute_leaf_hashes(records.select_packed(ledger.store, f"seq = {deletion_seq}"))[0].as_py().hex()
            )
            with ledger.edit_table(
                "records", {"leaf": f"if(seq = {deletion_seq}, toFixedString(unhex('{forged}'), 32), leaf)"}
            ):
                for scope in ({}, {"thread_id": thread_id}, {"until": ledger.midpoint_ns / 1e9}):
                    assert {kind for kind, *_ in ledger.list_log_violations(**scope)} == {"changed"}


def test_scope_excludes_other_records(ledger):
    early_thread_id, late_period = (
        ledger.scenarios[0].id,
        {"since": datetime.fromtimestamp(ledger.midpoint_ns / 1e9).astimezone().isoformat()},
    )
    with ledger.edit_table("records", {"name": "if(seq = 520, 'other', name)"}):
        assert (
            ledger.list_violations(thread_id=early_thread_id)
            == ledger.list_violations(until=ledger.midpoint_ns / 1e9)
            == []
        )
        assert (
            ledger.list_log_violations(thread_id="long")
            == ledger.list_log_violations(**late_period)
            == {("changed", 520, 520)}
        )
    with ledger.edit_table("approvals", {"approvers": f"if(thread_id = '{early_thread_id}', ['mallory'], approvers)"}):
        assert ledger.list_violations(thread_id="long") == []
        [violation] = ledger.list_violations(thread_id=early_thread_id)
        assert (violation["table"], violation["thread_id"]) == ("approvals", early_thread_id)


def test_other_tenant_violations_are_hidden(ledger):
    with ledger.edit_table("records", {"name": "if(seq = 520, 'other', name)"}):
        report = ledger.app.ledger.verifier.verify(VerificationScope("another"))
    assert (report.intact, report.records) == (False, 0)
    assert {
        (violation.message, violation.thread_id, violation.trace_id, violation.first_seq)
        for violation in report.problems
    } == {("data of another tenant is affected", None, None, None)}


def test_evidence_includes_deletion_record(ledger, tmp_path):
    (file := tmp_path / "erased.zip").write_bytes(ledger.http.get("/api/v1/threads/erased/evidence").content)
    key = ledger.app.sealing.sealer.keyring.public_key
    report = evidence_verifier.verify_evidence_file(file, [key])
    assert (report.intact, report.erased_records, reference_verifier.verify_file(file, str(key))) == (True, 1, "erased")


def test_missing_table_is_a_violation(ledger):
    for table in ("records", "seals", "spans"):
        ledger.store.execute(f"RENAME TABLE {table} TO hidden")
        try:
            assert ledger.list_violations()
        finally:
            ledger.store.execute(f"RENAME TABLE hidden TO {table}")


def test_upgrade_is_not_a_violation(ledger, monkeypatch):
    for change in ("spans UPDATE risk = 'outdated'", "events UPDATE digest = 1"):
        ledger.store.execute(f"ALTER TABLE {change} WHERE 1", settings={"mutations_sync": 2})
    monkeypatch.setattr(config, "_BUILD_DIGEST", "of the next version")
    ledger.app.core.materializer.log_consumer.config = dataclasses.replace(ledger.app.core.materializer.config)
    ledger.app.core.materializer.writer._cache = None  # as after a restart
    assert ledger.list_violations() == []


def test_rebuild_repairs_derived_rows(ledger):
    original_usage = ledger.http.get("/api/v1/usage").json()
    edits = {"threads": "cost_usd = 0", "usage_hours": "cost_usd = 0", "approvals": "approvers = ['mallory']"}
    for table, edit in edits.items():
        ledger.store.execute(f"ALTER TABLE {table} UPDATE {edit} WHERE 1", settings={"mutations_sync": 2})
    assert {violation["table"] for violation in ledger.list_violations()} == set(edits)
    assert ledger.http.get("/api/v1/usage").json() != original_usage
    ledger.http.post("/api/v1/ledger/rebuild").raise_for_status()
    assert ledger.list_violations() == []
    assert ledger.http.get("/api/v1/usage").json() == original_usage
