"""A webhook receiver on loopback."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


class Request(NamedTuple):
    path: str
    headers: dict
    data: bytes
    time: float

    @property
    def body(self):
        return json.loads(self.data, parse_constant=_refuse)


class Reply(NamedTuple):
    status: int = 200
    body: str | dict = ""
    headers: dict | None = None


class Receiver:
    def __init__(self):
        self.requests = []
        self.received = []
        """The bodies that got the usual reply."""
        self.statuses = []
        """What to answer first, in order: a status or a Reply."""
        self.usual = Reply()
        self.answering = threading.Event()
        """While it is cleared, requests hang."""
        self.answering.set()
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                data = self.rfile.read(int(self.headers["Content-Length"]))
                headers = {name.lower(): value for name, value in self.headers.items()}
                request = Request(self.path, headers, data, time.time())
                reply = outer.statuses.pop(0) if outer.statuses else outer.usual
                reply = Reply(reply) if isinstance(reply, int) else reply
                if reply == outer.usual:
                    outer.received.append(request.body)
                outer.requests.append(request)
                outer.answering.wait()
                # The sender may have given up by now.
                with contextlib.suppress(ConnectionError):
                    self.answer(reply)

            def answer(self, reply):
                self.send_response(reply.status)
                for name, value in (reply.headers or {}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write((reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode())

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.host}/hook/s3cr3t"

    @property
    def attempts(self):
        return len(self.requests)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        return self

    def __exit__(self, *error):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()
