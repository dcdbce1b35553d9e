"""The real ClickHouse engine (chDB) behind ClickHouse's HTTP interface, on loopback.

    python clickhouse_http.py DATA_DIR --port 8123

For machines where no clickhouse-server can be installed: clickhouse-connect's HTTP client and
other ClickHouse exporters talk to it unchanged. It has no replication, external data or
asynchronous inserts. With --config, a file that lets the engine's own user impersonate others, each
request runs with the grants and settings of the user that it names. Passwords are not checked.
"""

import argparse
import base64
import contextlib
import email
import gzip
import queue
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import chdb
import pyarrow as pa

INSERT = re.compile(rb"\s*(INSERT\s+INTO\s.*?)\sFORMAT\s+(\w+)[ \t]*(?:\n|$)", re.IGNORECASE | re.DOTALL)
TRANSPORT_OPTIONS = {
    "buffer_size",
    "client_protocol_version",
    "compress",
    "database",
    "decompress",
    "default_format",
    "enable_http_compression",
    "http_headers_progress_interval_ms",
    "password",
    "query",
    "query_id",
    "quota_key",
    "send_progress_in_http_headers",
    "session_id",
    "user",
    "wait_end_of_query",
    "async_insert",
    "wait_for_async_insert",
}


def _quote_string(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


class Engine:
    """Runs statements on pooled connections, one pool for each database and set of settings."""

    def __init__(self, path: str, config: str | None = None) -> None:
        self._path = f"{path}?config-file={config}" if config else path
        self._has_users = bool(config)
        self._keep_alive = chdb.connect(self._path)
        self._pools: dict[tuple[Any, ...], queue.SimpleQueue[Any]] = {}

    def run_statement(self, text: bytes, options: dict[str, str]) -> bytes:
        params = {key[6:]: value for key, value in options.items() if key.startswith("param_")}
        settings = {
            key: value
            for key, value in options.items()
            if key not in TRANSPORT_OPTIONS and not key.startswith("param_")
        }
        token = settings.pop("insert_deduplication_token", "")
        database = options.get("database") or "default"
        user = options.get("user", "default") if self._has_users else "default"
        pool = self._pools.setdefault((database, user, *sorted(settings.items())), queue.SimpleQueue())
        try:
            connection = pool.get_nowait()
        except queue.Empty:
            connection = chdb.connect(self._path)
            connection.query(f"USE `{database}`")
            if user != "default":
                connection.query(f"EXECUTE AS `{user}`")
            for key, value in settings.items():
                connection.query(f"SET {key} = {_quote_string(value)}")
        try:
            if token:
                connection.query(f"SET insert_deduplication_token = {_quote_string(token)}")
            if (insert := INSERT.match(text)) and b"SELECT" not in insert[1].upper().split():
                stream = connection.send_insert(insert[1].decode(), insert[2].decode())
                stream.append(text[insert.end() :])
                stream.finish()
                return b""
            output = options.get("default_format", "TabSeparated")
            return connection.query(text.decode(), output, params=params).bytes()
        finally:
            if token:
                connection.query("SET insert_deduplication_token = ''")
            pool.put(connection)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    engine: Engine

    def do_POST(self) -> None:
        url = urlsplit(self.path)
        options = dict(parse_qsl(url.query, keep_blank_values=True))
        if credentials := self.headers.get("Authorization", "").removeprefix("Basic "):
            options["user"] = base64.b64decode(credentials).decode().partition(":")[0]
        body = self._read_body()
        if (content_type := self.headers.get("Content-Type", "")).startswith("multipart/form-data"):
            form: Any = email.message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body)
            for part in form.get_payload():
                options[part.get_param("name", header="content-disposition")] = part.get_payload(decode=True).decode()
            body = b""
        text = options["query"].encode() + b"\n" + body if "query" in options else body
        if not text:
            return self._send_reply(200, b"Ok.\n")
        try:
            result = self.engine.run_statement(text, options)
        except Exception as error:
            code = re.search(r"Code: (\d+)", str(error))
            return self._send_reply(500, str(error).encode(), code[1] if code else "0")
        self._send_reply(200, result)

    do_GET = do_POST

    def _read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") == "chunked":
            chunks = []
            while size := int(self.rfile.readline(), 16):
                chunks.append(self.rfile.read(size))
                self.rfile.readline()
            self.rfile.readline()
            body = b"".join(chunks)
        else:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        match self.headers.get("Content-Encoding"):
            case "gzip":
                return gzip.decompress(body)
            case "lz4" | "zstd" as codec:
                return pa.CompressedInputStream(pa.BufferReader(body), codec).read()
        return body

    def _send_reply(self, status: int, body: bytes, exception_code: str | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if exception_code:
            self.send_header("X-ClickHouse-Exception-Code", exception_code)
        with contextlib.suppress(ConnectionError):  # the client may have disconnected
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_dir")
    parser.add_argument("--port", type=int, default=8123)
    parser.add_argument("--config")
    args = parser.parse_args()
    Handler.engine = Engine(args.data_dir, args.config)
    ThreadingHTTPServer(("127.0.0.1", args.port), Handler).serve_forever()


if __name__ == "__main__":
    main()
