"""`/health` over HTTP."""

import json
import socket
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any

from radixkv.sidecar.address import TcpAddress
from radixkv.tiers.driver import Driver


class HealthServer(ThreadingHTTPServer):
    def __init__(self, address: TcpAddress, driver: Driver) -> None:
        self.driver = driver
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        super().__init__((address.host.strip("[]"), address.port), _Handler)
        threading.Thread(
            target=self.serve_forever, args=(0.1,), name="radixkv-http", daemon=True
        ).start()

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's would also look the host up in DNS.

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: HealthServer
    timeout = 5

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/health":
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        # 200 even when degraded: RAM is serving, and a restart would only lose that too.
        problem = self.server.driver.stats().disk_problem
        body = json.dumps({"status": "degraded" if problem else "ok", "disk_problem": problem})
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: Any) -> None:
        """Probes would fill the log."""
