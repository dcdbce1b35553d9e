"""clickhouse_http.py as a two-shard cluster named `pair`, simulated by one embedded engine.

Both shards are this engine, and each sees only the rows that the sharding key assigns to it. The Distributed tables,
and the plans and results of queries over them, are therefore real. Replication is not: ON CLUSTER and Replicated
engines need a server, so those statements are parsed as received and then run without these clauses.
"""

import re
import socket
import sys
from http.server import ThreadingHTTPServer
from pathlib import Path

from tests.support.clickhouse_http import Engine, Handler

_ON_CLUSTER = re.compile(rb" ON CLUSTER 'pair'")
_REPLICATED = re.compile(rb"Replicated(\w*MergeTree)\('[^']*', '\{replica\}'(?:, )?")
_DISTRIBUTED = re.compile(r"Distributed\('pair', '([\w-]+)', '(\w+)', (cityHash64\([^)]*\))\)")


class TwoShardEngine(Engine):
    def __init__(self, path):
        super().__init__(path)
        self._filters = {}

    def run_statement(self, text, options):
        if re.match(rb"\s*(CREATE|ALTER|DROP|OPTIMIZE|TRUNCATE|SYSTEM)", text):
            if not _ON_CLUSTER.search(text):
                raise ValueError("Code: 62. This statement would reach only one host")
            super().run_statement(b"EXPLAIN AST " + text, options)
            if table := _DISTRIBUTED.search(text.decode()):
                self._filters[f"{table[1]}.{table[2]}"] = f"{table[3]} % 2 + 1 = shardNum()"
            text = _REPLICATED.sub(rb"\1(", _ON_CLUSTER.sub(b"", text))
        else:
            options = options | {"additional_table_filters": repr(self._filters)}
        return super().run_statement(text, options)


if __name__ == "__main__":
    engine_directory, _, port = sys.argv[1:]
    with socket.socket() as unused:  # a shard at the engine's own port is read in process, so nothing connects to it
        unused.bind(("127.0.0.1", 0))
        engine_port = unused.getsockname()[1]
        shard = f"<shard><replica><host>127.0.0.1</host><port>{engine_port}</port></replica></shard>"
        servers = f"<tcp_port>{engine_port}</tcp_port><remote_servers><pair>{shard * 2}</pair></remote_servers>"
        (config := Path(f"{engine_directory}.xml")).write_text(f"<clickhouse>{servers}</clickhouse>")
        Handler.engine = TwoShardEngine(f"{engine_directory}?config-file={config}")
        ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
