"""A loopback proxy on the daemon's link to the API server, which makes that link as bad as a test wants."""

import contextlib
import http.client
import json
import queue
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from hami_plugin.kube.api import tls_context


class ApiProxy:
    def __init__(self, token):
        self.token = token
        self.requests = []  # (time, method, path), watches aside
        self.generation = 0  # watches that were opened in an earlier one are cut
        self.heal()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), lambda *arguments: _Handler(self, *arguments))
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def heal(self):
        self.status = lambda method, path: None  # answers a request in the server's place
        self.delay = lambda method, path: 0  # before a request is passed on
        self.reply_delay = lambda method, path: 0  # after the server has answered it
        self.retry_after = 1
        self.watch_lag = 0
        self.watches_refused = False

    def throttle(self, lag=0):
        self.status = lambda method, path: 429
        self.watch_lag = lag

    def slow_down(self, seconds, lag=0):
        self.delay = lambda method, path: seconds
        self.watch_lag = lag

    def fail(self, status=503):
        self.status = lambda method, path: status
        self.watches_refused = status
        self.generation += 1

    def kubeconfig(self):
        return {
            "current-context": "it",
            "clusters": [{"name": "it", "cluster": {"server": f"http://127.0.0.1:{self._server.server_port}"}}],
            "users": [{"name": "it", "user": {"token": self.token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        }

    def close(self):
        self.generation += 1
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, proxy, *arguments):
        self.proxy = proxy
        with contextlib.suppress(OSError):  # the daemon went away
            super().__init__(*arguments)

    def log_message(self, *arguments):
        pass

    def serve(self):
        proxy, watching = self.proxy, "watch=true" in self.path
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if not watching:
            proxy.requests.append((time.monotonic(), self.command, self.path))
        if status := proxy.watches_refused if watching else proxy.status(self.command, self.path):
            return self.reply(status, json.dumps({"message": f"the proxy answers {status}"}).encode())
        time.sleep(0 if watching else proxy.delay(self.command, self.path))
        with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", context=tls_context(False))) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            if watching and response.status == 200:
                return self.relay(response, upstream.sock)
            try:
                data = response.read()
            except http.client.IncompleteRead:  # the API server was stopped
                return self.reply(502, b"{}")
        time.sleep(proxy.reply_delay(self.command, self.path))
        return self.reply(response.status, data)

    do_GET = do_PATCH = do_POST = do_PUT = do_DELETE = serve

    def reply(self, status, data):
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", str(self.proxy.retry_after))
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def relay(self, response, connection):
        lines, generation, self.close_connection = queue.SimpleQueue(), self.proxy.generation, True

        def read():
            with contextlib.suppress(OSError, http.client.HTTPException, ValueError, AttributeError):
                for line in response:
                    lines.put((time.monotonic(), line))
            lines.put((0, b""))

        threading.Thread(target=read, daemon=True).start()
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        try:
            while generation == self.proxy.generation:
                with contextlib.suppress(queue.Empty):
                    arrived, line = lines.get(timeout=0.05)
                    while time.monotonic() < arrived + self.proxy.watch_lag and generation == self.proxy.generation:
                        time.sleep(0.02)
                    if not line or generation != self.proxy.generation:
                        return
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        finally:
            connection.shutdown(2)
