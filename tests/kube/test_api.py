import json
import shutil
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hami_plugin.errors import ApiError
from hami_plugin.kube.api import Api, tls_context
from hami_plugin.simulation.stage import wait_for
from tests.support.pods import ascend_pod, chips
from tests.support.stage import patched

REGISTER = "hami.io/node-register-Ascend910B3"


def test_a_silent_watch_is_read_past_and_an_expired_one_is_listed_again(scene):
    node = scene("910b3")
    node.start(launcher=patched("import hami_plugin.kube.informer as informer", "informer.SILENCE_SECONDS = 2"))
    node.api.watches_stalled = True
    assert node.env(ascend_pod("p", chips(node.machine)[4]))["ASCEND_VISIBLE_DEVICES"] == "4"
    node.annotate({REGISTER: None})
    wait_for(lambda: REGISTER in node.annotations, "a repair without the watch")
    assert "lost the watch" not in node.log
    with node.api.lock:
        node.annotate({REGISTER: None})
        node.api.oldest_version, node.api.watches_stalled = len(node.api.changes), False
    wait_for(lambda: REGISTER in node.annotations, "a repair after the 410")


def test_a_stale_copy_of_a_namesake_is_not_served(scene):
    node = scene("910b3")
    node.start()
    ids = chips(node.machine)
    stale = node.bind(ascend_pod("p", ids[1]))
    wait_for(lambda: node.env(ascend_pod("sync", ids[0])))
    node.api.watches_stalled = True
    node.delete(stale.name)
    assert node.env(ascend_pod("p", ids[2]))["ASCEND_VISIBLE_DEVICES"] == "2"


def test_a_rotated_token_is_read_again_at_once_for_watches_too(scene):
    node = scene("910b3")
    node.start(launcher=patched("import hami_plugin.kube.informer as informer", "informer.SILENCE_SECONDS = 1"))
    accepted = []
    node.api.write_kubeconfig(node.folder / "kubeconfig", "rotated")
    node.api.intercept = lambda method, path, token: accepted.append(path) if token == "Bearer rotated" else 401
    node.run(ascend_pod("p", chips(node.machine)[0]))
    assert node.pod_annotations("p")["hami.io/bind-phase"] == "success"
    wait_for(lambda: any("watch" in path for path in accepted))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_certificates_without_key_identifiers_are_accepted_and_still_verified(tmp_path, monkeypatch):
    def openssl(command):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)

    bare = "subjectKeyIdentifier=none\nauthorityKeyIdentifier=none\n"
    (tmp_path / "ca.ext").write_text(bare + "basicConstraints=CA:TRUE\n")
    (tmp_path / "server.ext").write_text(bare + "subjectAltName=IP:127.0.0.1\n")
    for name in ("ca", "other", "server"):
        openssl(f"req -newkey ed25519 -nodes -subj /CN={name} -keyout {name}.key -out {name}.csr")
    for name in ("ca", "other"):
        openssl(f"x509 -req -in {name}.csr -signkey {name}.key -extfile ca.ext -out {name}.pem")
    openssl("x509 -req -in server.csr -CA ca.pem -CAkey ca.key -set_serial 1 -extfile server.ext -out server.pem")

    tokens = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            self.wfile.write(b'HTTP/1.0 200 OK\r\nContent-Length: 12\r\n\r\n{"ok": true}')

    server, context = HTTPServer(("127.0.0.1", 0), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def get(authority, **more):
        cluster = {"server": f"https://127.0.0.1:{server.server_port}"}
        cluster |= {"certificate-authority": f"{tmp_path}/{authority}.pem"} if authority else {}
        config = {
            "current-context": "it",
            "clusters": [{"name": "it", "cluster": cluster | more}],
            "users": [{"name": "it", "user": {"token": "t"}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        return Api(str(tmp_path / "kubeconfig")).request("GET", "/")

    try:
        assert get("ca") == {"ok": True}
        with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
            get("other")
        with pytest.raises(ApiError, match="mismatch"):
            get("ca", **{"tls-server-name": "elsewhere.example"})
        monkeypatch.setenv("SSL_CERT_FILE", f"{tmp_path}/ca.pem")
        assert get(None) == {"ok": True}  # the system's authorities count where the file names none
        # The same with a pod's credentials, whose token is rotated under the client.
        shutil.copy(tmp_path / "ca.pem", tmp_path / "ca.crt")
        monkeypatch.setattr("hami_plugin.kube.api.SERVICE_ACCOUNT", tmp_path)
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
        api = Api()
        for token in ("first", "second"):
            (tmp_path / "token").write_text(token)
            api.request("GET", "/")
        assert tokens == ["Bearer t", "Bearer t", "Bearer first", "Bearer second"]
    finally:
        server.shutdown()
    assert not tls_context(True).verify_flags & ssl.VERIFY_X509_STRICT
