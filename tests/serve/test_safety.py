"""Keys, other sites' pages, and uploads that are not what they should be."""

import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support.deployed import store
from support.service import Server

import lumora as lm
from lumora.cli import main
from lumora.serve.server import _bind
from lumora.serve.settings import ServerSettings

X = np.zeros((1, 4), np.float32)


@pytest.fixture(scope="module")
def keyless(tmp_path_factory):
    flags = "--device", "reference", "--max-upload", "1MB", "--allow-origin", "https://friend.test"
    server = Server(tmp_path_factory.mktemp("safety") / "data", *flags)
    yield server
    server.stop()


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_an_address_other_than_loopback_needs_a_key(monkeypatch):
    monkeypatch.delattr("lumora.serve.server.socket")  # Even if the check fails, nothing listens.
    with pytest.raises(lm.LumoraError, match="needs a key"):
        _bind(ServerSettings(host="0.0.0.0"), has_keys=False)


def test_keys_have_rights_and_meters_of_their_own(serve, perceptron, capsys, tmp_path):
    store(tmp_path / "data", tiny=1)
    server = serve("--api-key", "call-secret", "--admin-key", "deploy-secret")
    assert main(["keys", "add", "<i>team</i>", "--data", str(server.data)]) == 0
    made = capsys.readouterr().out.strip()
    for path in ("/v2/models/tiny", "/api/deployments", "/api/usage", "/metrics"):
        for headers in ({"Authorization": ""}, bearer("wrong")):
            assert server.http.get(path, headers=headers).status_code == 401
    assert server.http.get("/v2/health/ready", headers=bearer("wrong")).status_code == 200
    assert server.http.get("/metrics", headers=bearer("deploy-secret")).status_code == 200
    for key in ("call-secret", made):
        assert server.http.get("/metrics", headers=bearer(key)).status_code == 403
        assert (
            server.http.get("/api/deployments/tiny", headers=bearer(key)).json()["queued"] is None
        )
        assert server.post("tiny", headers=bearer(key), x=X).status_code == 200
        for method, path in (("PUT", "m"), ("DELETE", "tiny"), ("POST", "tiny/rollback")):
            response = server.http.request(method, f"/api/deployments/{path}", headers=bearer(key))
            assert response.status_code == 403
    assert {x["key"] for x in server.usage("tiny")} == {"api-key", "<i>team</i>"}
    own = server.http.get("/api/usage", headers=bearer(made)).json()["usage"]
    assert [x["key"] for x in own] == ["<i>team</i>"]
    assert main(["deploy", str(perceptron), "--url", server.url, "--api-key", made]) == 1
    assert "may only call" in capsys.readouterr().err
    stored = b"".join(x.read_bytes() for x in server.data.glob("service.db*"))
    assert b"team" in stored and made.encode() not in stored and b"secret" not in stored
    assert main(["keys", "--data", str(server.data), "revoke", "<i>team</i>"]) == 0
    assert server.post("tiny", headers=bearer(made), x=X).status_code == 401


@pytest.mark.parametrize(
    "headers, status",
    [
        ({}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "https://friend.test", "Sec-Fetch-Site": "cross-site"}, 200),
        ({"Origin": "https://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Host": "["}, 403),
    ],
)
def test_another_sites_page_is_refused(keyless, headers, status):
    assert keyless.http.get("/api/deployments", headers=headers).status_code == status


@pytest.mark.parametrize(
    "name", ["..%2Fup", "%2E%2E", "a%2Fb", "<script>", "a%00", "x" * 65, "a%20b"]
)
def test_a_name_that_is_no_name_is_refused(keyless, perceptron, name):
    response = keyless.http.put(f"/api/deployments/{name}", content=perceptron.read_bytes())
    assert response.status_code == 400 and "cannot name a deployment" in response.json()["error"]
    assert response.headers["Content-Type"] == "application/json"


def test_a_bad_file_is_refused_and_leaves_nothing(keyless, perceptron, tmp_path):
    good, total = perceptron.read_bytes(), lm.State.zeros((), np.float32)

    def add(x):
        total.value = total.value + x
        return total.value

    lm.export(lm.compile(add), tmp_path / "add.lumora", np.float32(1))
    for content, status, cause in [
        (good[:-40], 400, "the uploaded file is damaged (it is cut short"),
        (good[:-100] + bytes([good[-100] ^ 1]) + good[-99:], 400, "checksum"),
        (Path(sys.executable).read_bytes()[:1000], 400, "is not a .lumora file"),
        ((tmp_path / "add.lumora").read_bytes(), 400, "lm.State"),
        (bytes(1_000_001), 413, "limit"),
        (iter([bytes(1_000_001)]), 413, "limit"),
    ]:
        response = keyless.http.put("/api/deployments/m", content=content)
        assert response.status_code == status and cause in response.json()["error"]
        assert str(keyless.data) not in response.text
    assert not list((keyless.data / "deployments").iterdir())


def test_the_command_line_names_what_is_wrong(keyless, perceptron, tmp_path, capsys):
    (tmp_path / "large.lumora").write_bytes(bytes(2_000_000))
    for arguments, cause in [
        (["deploy", tmp_path / "large.lumora"], "--max-upload"),
        (["deploy", tmp_path, "--name", "m"], "is a folder"),
        (["deploy", perceptron, "--name", "../m"], "cannot name"),
        (["deployments", "delete", "absent"], "there is no model 'absent'"),
        (["usage", "--since", "yesterday"], "--since"),
    ]:
        assert main([*map(str, arguments), "--url", keyless.url]) == 1
        assert cause in capsys.readouterr().err


def test_the_first_database_still_opens(serve, tmp_path, capsys):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "service-v1", tmp_path / "data")
    server = serve()
    server.http.headers.update(bearer("an-example"))
    (used,) = server.usage("negate")
    assert (used["key"], used["requests"]) == ("example", 1)
    np.testing.assert_array_equal(server.infer("negate", x=X + 2), X - 2)
    server.stop()
    with closing(sqlite3.connect(server.data / "service.db")) as database:
        database.execute("PRAGMA user_version = 1000")
    assert main(["usage", "--data", str(server.data)]) == 1
    assert "later Lumora" in capsys.readouterr().err
