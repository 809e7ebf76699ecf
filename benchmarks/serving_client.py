"""A `fraudflow serve` process, and an HTTP client that adds little to a latency."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import httptools

from deployments.stack.servers import is_healthy


class Client:
    """One keep-alive connection. A general client such as httpx costs more than the service."""

    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._parser = httptools.HttpResponseParser(self)

    def post_json(self, path: str, content: Any) -> Any:
        body = json.dumps(content).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        self._body, self._is_complete = b"", False
        self._socket.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        while not self._is_complete:
            if not (data := self._socket.recv(65536)):
                raise ConnectionError("The service closed the connection")
            self._parser.feed_data(data)
        if (status := self._parser.get_status_code()) != 200:
            raise RuntimeError(f"{path} returned {status}: {self._body.decode()}")
        return json.loads(self._body)

    def close(self) -> None:
        self._socket.close()

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._is_complete = True


@contextlib.contextmanager
def run_service(
    *arguments: object, environment: Mapping[str, str] | None = None
) -> Iterator[tuple[subprocess.Popen, int]]:
    """Yield a ready `fraudflow serve ARGUMENTS` and its port, and stop it with SIGTERM."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "deployments.cli", "serve", "--port", port, *arguments]
    process = subprocess.Popen(list(map(str, command)), env=environment, stdout=sys.stderr)
    try:
        while not is_healthy(f"http://127.0.0.1:{port}/health/ready"):
            if process.poll() is not None:
                raise RuntimeError(f"fraudflow serve exited with status {process.returncode}")
            time.sleep(0.1)
        yield process, port
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait()
