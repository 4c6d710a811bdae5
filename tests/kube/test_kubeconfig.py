"""A kubeconfig leads to the cluster, and the identity, that it leads kubectl to."""

import base64
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hami_plugin.errors import ApiError
from hami_plugin.kube.api import Api
from tests.support.clusters import Recorder, write_kubeconfig

V1 = "client.authentication.k8s.io/v1"


@pytest.fixture
def serve(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    servers = []
    yield lambda *tls: servers.append(Recorder(*tls)) or servers[-1]
    for server in servers:
        server.close()


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def config(tmp_path, server):
    """Writes a kubeconfig for `server`."""
    return lambda user=None, **more: write_kubeconfig(tmp_path / "config", server.url, user, **more)


@pytest.fixture
def refusal(cli, server):
    """The one line with which `cordon` stops before it has sent anything."""

    def run(kubeconfig, *arguments):
        result = cli("cordon", "node-1", "0", f"--kubeconfig={kubeconfig}", *arguments)
        assert (result.status, result.err.count("\n"), server.requests) == (2, 1, []), result.err
        return result.err

    return run


def get(*paths, context=None):
    api = Api(":".join(map(str, paths)), context)
    api.request("GET", "/")
    return api


@pytest.mark.parametrize("second_name", ["a", "b"])
def test_the_first_file_wins_for_the_current_context_and_for_each_name(serve, tmp_path, second_name):
    first, second = serve(), serve()
    a = write_kubeconfig(tmp_path / "a", first.url, name="a", namespace="ours")
    b = write_kubeconfig(tmp_path / "b", second.url, {"as": "other"}, name=second_name, namespace="theirs")
    assert get(a, b).default_namespace() == "ours"
    assert (first.tokens, second.tokens) == (["Bearer a"], [])
    assert "Impersonate-User" not in first.requests[0].headers  # entries are taken whole


@pytest.mark.parametrize("content", [None, "", "# nothing\n", "{}", "current-context: ''\nclusters: null\nusers:\n"])
def test_a_missing_or_empty_file_in_the_list_changes_nothing(server, config, tmp_path, content):
    if content is not None:
        (tmp_path / "blank").write_text(content)
    get(tmp_path / "blank", "", config(), tmp_path / "blank")
    assert server.tokens == ["Bearer it"]


def test_a_context_may_be_chosen_in_one_file_and_defined_in_another(server, tmp_path):
    (tmp_path / "choice").write_text("current-context: b\n")
    paths = [tmp_path / "choice", *(write_kubeconfig(tmp_path / name, server.url, name=name) for name in "ab")]
    get(*paths)
    get(*paths, context="a")
    assert server.tokens == ["Bearer b", "Bearer a"]


def test_switching_the_context_does_not_move_a_command_that_is_running(serve, tmp_path):
    first, second = serve(), serve()
    a, b = write_kubeconfig(tmp_path / "a", first.url, name="a"), write_kubeconfig(tmp_path / "b", second.url, name="b")
    api = get(a, b)
    for path in (a, b):
        Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | {"current-context": "b"}))
    first.answers = [(401, {})]
    api.request("GET", "/")
    assert (len(first.requests), second.requests) == (3, [])


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"current-context": ""}, "no current-context"),
        ({"current-context": "gone"}, "no context named 'gone'"),
        ({"clusters": []}, "no cluster named 'it'"),
        ({"users": []}, "no user named 'it'"),
        ({"clusters": [{"name": "it", "cluster": {}}]}, "has no server"),
        ({"users": [{"name": "it", "user": {}}] * 2}, "two users named 'it'"),
        ({"users": "SECRET"}, "users"),
        ({"users": [{"name": "it", "user": {"token": ["SECRET"]}}]}, "token"),
        ({"users": [{"name": "it", "user": {"token": "SECRET\nmore"}}]}, "line break"),
        ({"users": [{"name": "it", "user": {"tokenFile": "gone"}}]}, "gone"),
        ({"users": [{"name": "it", "user": {"client-certificate-data": "U0VDUkVU"}}]}, "client-key"),
        ({"users": [{"name": "it", "user": {"auth-provider": {"name": "gcp"}}}]}, "exec plugin"),
    ],
)
def test_a_kubeconfig_that_leads_nowhere_is_refused_without_showing_secrets(config, refusal, changes, said):
    message = refusal(config(**changes))
    assert (said in message, "SECRET" in message) == (True, False), message


def test_a_broken_file_is_named_and_never_skipped(config, refusal, tmp_path):
    (tmp_path / "broken").write_text("users: [{token: SECRET\n")
    message = refusal(f"{tmp_path}/broken:{config()}")
    assert (f"{tmp_path}/broken" in message, "SECRET" in message) == (True, False)
    assert "does not exist" in refusal(tmp_path / "gone")


def test_a_token_file_is_beside_its_own_kubeconfig_and_is_read_for_each_request(server, tmp_path):
    first = write_kubeconfig(tmp_path / "one/config", server.url, users=[])
    second = write_kubeconfig(tmp_path / "two/config", server.url, {"tokenFile": "token", "token": "stale"})
    (tmp_path / "one/token").write_text("wrong")
    (tmp_path / "two/token").write_text("first\n")
    api = get(first, second)
    (tmp_path / "two/token").write_text("second\n")
    api.request("GET", "/")
    assert server.tokens == ["Bearer first", "Bearer second"]


def test_a_password_is_sent_as_basic_authentication(server, config):
    get(config({"username": "ann", "password": "secret"}))
    assert server.tokens == ["Basic YW5uOnNlY3JldA=="]


def test_all_four_impersonation_keys_are_sent_on_reads_and_writes(server, config):
    extra = {"acme.com/project": ["x", "y"]}
    user = {"token": "t", "as": "zoë", "as-uid": "7", "as-groups": ["dev", "ops"], "as-user-extra": extra}
    get(config(user)).request("PATCH", "/", {})
    assert len(server.requests) == 2
    for request in server.requests:
        assert [header for header in request.headers.items() if header[0].startswith("Impersonate")] == [
            ("Impersonate-User", "zoë".encode().decode("latin-1")),
            ("Impersonate-Uid", "7"),
            ("Impersonate-Group", "dev"),
            ("Impersonate-Group", "ops"),
            ("Impersonate-Extra-acme.com%2Fproject", "x"),
            ("Impersonate-Extra-acme.com%2Fproject", "y"),
        ]


@pytest.mark.parametrize("keys", [{"as-uid": "7"}, {"as-groups": ["dev"]}, {"as-user-extra": {"a": ["b"]}}])
def test_impersonation_without_a_user_is_refused(config, refusal, keys):
    assert "`as`" in refusal(config({"token": "t", **keys}))


def plugin(code, **more):
    return {"exec": {"apiVersion": V1, "command": sys.executable, "args": ["-S", "-c", code], **more}}


def printing(status, version=V1):
    return f"print({json.dumps({'apiVersion': version, 'kind': 'ExecCredential', 'status': status})!r})"


def test_a_missing_exec_plugin_is_refused_with_its_install_hint(config, refusal):
    message = refusal(
        config(plugin("", command="no-such-login", installHint="Install it with\n  brew install login\n"))
    )
    assert ("no-such-login" in message, "Install it with brew install login" in message) == (True, True)


@pytest.mark.parametrize(
    ("user", "said"),
    [
        (plugin("raise SystemExit(3)"), "exit status 3"),
        (plugin("raise SystemExit(3)", installHint="See the wiki"), "See the wiki"),
        (plugin("print('SECRET')"), "ExecCredential"),
        (plugin(printing({})), "neither a token nor"),
        (plugin(printing({"clientCertificateData": "SECRET"})), "neither a token nor"),
        (plugin(printing({"token": "SECRET"}, "v0")), "'v0'"),
        (plugin(printing({"token": "SECRET"}), interactiveMode="Always"), "terminal"),
        (plugin("", command="/"), "Permission denied"),
    ],
)
def test_a_failing_exec_plugin_never_leads_to_an_anonymous_request(config, refusal, user, said):
    message = refusal(config(user))
    assert (said in message, "SECRET" in message) == (True, False), message


def test_an_exec_plugin_is_found_beside_its_own_file_and_runs_as_under_kubectl(server, tmp_path, monkeypatch):
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": 5}}
    user = plugin("", command="./login", args=[], env=[{"name": "WHO", "value": "ann"}], provideClusterInfo=True)
    first = write_kubeconfig(tmp_path / "one/config", server.url, cluster={"extensions": [extension]}, users=[])
    second = write_kubeconfig(tmp_path / "two/config", server.url, user)
    answer = json.dumps({"apiVersion": V1, "kind": "ExecCredential", "status": {"token": "%s"}})
    script = f"#!/bin/sh\necho \"$KUBERNETES_EXEC_INFO\" >info\nprintf '{answer}' $WHO\n"
    (tmp_path / "two/login").write_text(script)
    (tmp_path / "two/login").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    get(first, second)
    assert server.tokens == ["Bearer ann"]
    spec = json.loads((tmp_path / "info").read_text())["spec"]
    assert spec == {"interactive": False, "cluster": {"server": server.url, "config": {"audience": 5}}}


@pytest.mark.parametrize(("year", "runs"), [(2001, 3), (2999, 1)])
def test_an_exec_plugin_runs_again_only_when_its_credential_has_expired(server, config, tmp_path, year, runs):
    status = {"token": "t", "expirationTimestamp": f"{year}-01-01T00:00:00Z"}
    api = get(config(plugin(f"open({str(tmp_path / 'runs')!r}, 'a').write('x'); {printing(status)}")))
    for _ in range(2):
        api.request("GET", "/")
    assert (len((tmp_path / "runs").read_text()), server.tokens) == (runs, ["Bearer t"] * 3)


def test_a_command_logs_in_once(config, cli, tmp_path):
    user = plugin(f"open({str(tmp_path / 'runs')!r}, 'a').write('x'); {printing({'token': 't'})}")
    assert cli("why", f"--kubeconfig={config(user)}").status == 0
    assert (tmp_path / "runs").read_text() == "x"


def test_a_token_in_the_file_is_used_without_running_the_plugin(server, config):
    get(config({"token": "t", **plugin("raise SystemExit(1)")}))
    assert server.tokens == ["Bearer t"]


def oidc(issuer, token):
    settings = {"idp-issuer-url": issuer.url, "client-id": "c", "client-secret": "s", "refresh-token": "once"}
    return {"auth-provider": {"name": "oidc", "config": settings | ({"id-token": token} if token else {})}}


def jwt(seconds_left):
    claims = json.dumps({"exp": int(time.time() + seconds_left)}).encode()
    return f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.c2ln"


def test_an_oidc_token_is_used_for_as_long_as_kubectl_would_use_it(serve, server, config):
    issuer, token = serve(), jwt(120)
    get(config(oidc(issuer, token)))
    assert (server.tokens, issuer.requests) == ([f"Bearer {token}"], [])


@pytest.mark.parametrize("token", [jwt(-60), None, "garbage", "a.e30.c", "a.W10.c"], ids=range(5))
def test_the_oidc_refresh_token_is_never_spent(serve, config, refusal, token):
    issuer = serve()
    assert "kubectl" in refusal(config(oidc(issuer, token)))
    assert issuer.requests == []


@pytest.mark.parametrize("no_proxy", ["*", "127.0.0.1"])
def test_proxy_url_is_used_whatever_no_proxy_says(serve, server, config, monkeypatch, no_proxy):
    proxy = serve()
    monkeypatch.setenv("NO_PROXY", no_proxy)
    get(config(cluster={"proxy-url": proxy.url.replace("//", "//ann:p%40ss@")}))
    assert ([request.path for request in proxy.requests], server.requests) == ([f"{server.url}/"], [])
    assert proxy.requests[0].headers["Proxy-Authorization"] == "Basic YW5uOnBAc3M="


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "ftp"])
def test_a_proxy_that_cannot_be_used_is_refused_and_not_bypassed(serve, config, refusal, scheme):
    message = refusal(config(cluster={"proxy-url": serve().url.replace("http://", f"{scheme}://ann:SECRET@")}))
    assert (scheme in message, "SECRET" in message) == (True, False)


@pytest.mark.parametrize(
    ("host", "variables", "proxied"),
    [
        ("api.cluster.test", {"HTTP_PROXY": "http://{}"}, True),
        ("api.cluster.test", {"http_proxy": "{}"}, True),
        ("api.cluster.test", {"HTTP_PROXY": "http://{}", "NO_PROXY": "other.test, *.cluster.test"}, False),
        ("api.cluster.test", {"HTTP_PROXY": "socks5://{}", "no_proxy": "cluster.test"}, False),
        ("api.cluster.test", {"ALL_PROXY": "socks5://{}", "HTTPS_PROXY": "http://{}"}, False),
        ("127.0.0.1", {"HTTP_PROXY": "http://{}"}, False),
        ("localhost", {"HTTP_PROXY": "http://{}"}, False),
    ],
)
def test_the_proxy_variables_count_as_for_kubectl(serve, server, tmp_path, monkeypatch, host, variables, proxied):
    proxy, resolve = serve(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda name, *rest: resolve("127.0.0.1", *rest))
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(f"127.0.0.1:{proxy.server_port}"))
    get(write_kubeconfig(tmp_path / "config", f"http://{host}:{server.server_port}"))
    assert (len(proxy.requests), len(server.requests)) == (proxied, not proxied)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
@pytest.mark.parametrize("form", ["files", "data", "exec"])
def test_a_client_certificate_is_presented(serve, tmp_path, form):
    folder = tmp_path / "two"
    folder.mkdir()
    make = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=it -addext subjectAltName=IP:127.0.0.1 -keyout key -out crt"
    )
    subprocess.run(make.split(), cwd=folder, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "crt", folder / "key")
    tls.load_verify_locations(folder / "crt")
    tls.verify_mode = ssl.CERT_REQUIRED
    server = serve(tls)
    certificate, key = (folder / "crt").read_text(), (folder / "key").read_text()
    encoded, encoded_key = (base64.b64encode(pem.encode()).decode() for pem in (certificate, key))
    user = {
        "files": {"client-certificate": "crt", "client-key": "key"},
        "data": {"client-certificate-data": encoded, "client-key-data": encoded_key},
        "exec": plugin(printing({"clientCertificateData": certificate, "clientKeyData": key})),
    }[form]
    cluster = {"certificate-authority": "crt"} if form == "files" else {"certificate-authority-data": encoded}
    (tmp_path / "first").write_text("current-context: it")
    get(tmp_path / "first", write_kubeconfig(folder / "config", server.url, user, cluster))
    assert server.tokens == [None]
    with pytest.raises(ApiError, match="did not answer"):
        get(write_kubeconfig(folder / "config", server.url, {}, cluster))


def test_the_daemon_reads_its_kubeconfig_by_the_same_rules(scene, server, tmp_path):
    node = scene("t4")
    other = write_kubeconfig(tmp_path / "other", server.url, name="other")
    node.start(node.limiters, f"--kubeconfig={node.folder}/kubeconfig:{other}")
    assert (bool(node.api.requests), server.requests) == (True, [])
