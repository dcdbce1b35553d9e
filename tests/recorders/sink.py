"""An OTLP/HTTP sink that stores trace and log request bodies in arrival order."""

import gzip
from http.server import BaseHTTPRequestHandler, HTTPServer


class RecordingSink(HTTPServer):
    def __init__(self, port):
        super().__init__(("127.0.0.1", port), OtlpRequestHandler)
        self.bodies = []  # (signal, "pb" or "json", bytes)


class OtlpRequestHandler(BaseHTTPRequestHandler):
    def read_body(self):
        if "Content-Length" in self.headers:
            return self.rfile.read(int(self.headers["Content-Length"]))
        body = b""
        while chunk_size := int(self.rfile.readline(), 16):
            body += self.rfile.read(chunk_size)
            self.rfile.readline()
        self.rfile.readline()
        return body

    def do_POST(self):
        body, content_type, signal = self.read_body(), self.headers["Content-Type"], self.path.rsplit("/", 1)[1]
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        if signal in ("traces", "logs"):
            self.server.bodies.append((signal, "json" if "json" in content_type else "pb", body))
        response_body = b"{}" if "json" in content_type else b""
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(response_body)))
        self.end_headers()
        self.wfile.write(response_body)

    def log_message(self, *args):
        pass
