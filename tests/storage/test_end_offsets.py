import contextlib

from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import records
from threadledger.storage.schema.migrator import apply_migrations


def test_wrong_estimate_gives_correct_end_offsets(clickhouse, tmp_path):
    with contextlib.closing(ClickHouseClient(tmp_path, clickhouse.url)) as client:
        client.open()
        apply_migrations(client)
        for log_id, record_count in (("long", 40_000), ("short", 1)):
            client.execute(f"INSERT INTO records (log_id, seq) SELECT '{log_id}', number FROM numbers({record_count})")
        for estimate in (0, 1, 2, 39_999, 40_000, 40_001, 2**64 - 1):
            for log_ids in (["long"], ["long", "short", "expired"]):
                assert records.read_end_offsets_near(client, dict.fromkeys(log_ids, estimate)) == {
                    "long": 40_000,
                    "short": 1,
                }
