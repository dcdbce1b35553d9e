import contextlib

from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.errors import ErrorCode


def test_error_code_names_match_clickhouse(clickhouse, tmp_path):
    with contextlib.closing(ClickHouseClient(tmp_path, clickhouse.url)) as client:
        client.open()
        sql = "SELECT arrayJoin({codes:Array(Int32)}) AS code, toString(errorCodeToName(code))"
        names = dict(client.query_frame(sql, {"codes": [code.value for code in ErrorCode]}).iter_rows())
    assert names == {code.value: code.name for code in ErrorCode}
