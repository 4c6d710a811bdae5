"""Servers that record what reaches them, and kubeconfigs that lead there."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Recorder(ThreadingHTTPServer):
    """Plays an API server, a proxy or an issuer. It gives the `answers` in turn, and then an empty list."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []
        self.answers = []  # status and headers
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def tokens(self):
        return [request.headers["Authorization"] for request in self.requests]

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.server.requests.append(self)
        status, headers = self.server.answers.pop(0) if self.server.answers else (200, {})
        body = json.dumps({"metadata": {}, "items": [], "message": f"status {status}"}).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PATCH = do_POST = answer

    def log_message(self, *arguments):
        pass


def write_kubeconfig(path, server, user=None, cluster=None, name="it", namespace=None, **top):
    """One context, cluster and user, which are all called `name`."""
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "clusters": [{"name": name, "cluster": {"server": server, **(cluster or {})}}],
        "users": [{"name": name, "user": {"token": name} if user is None else user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}],
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(config | top))
    return str(path)
