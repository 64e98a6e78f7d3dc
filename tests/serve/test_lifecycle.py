"""Deployments and workers as they come and go, on purpose or not."""

import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.deployed import store
from support.service import wait_until

import lumora as lm
from lumora.cli import main

X = np.float32([[1, -2, 3, 4]])


@pytest.fixture(scope="module")
def negate(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "negate.lumora"
    lm.export(lm.compile(lambda x: -x), path, X)
    return path


def folders(server):
    return list((server.data / "deployments").iterdir())


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_replace_roll_back_and_delete_drop_no_request(serve, perceptron, negate, capsys):
    server, done, seen = serve(), threading.Event(), []

    def command(*arguments):
        assert main([*map(str, arguments), "--url", server.url]) == 0
        return capsys.readouterr().out

    def call():
        while not done.wait(0.005):
            response = server.post("m", x=X)
            seen.append(response.json().get("model_version", response.text))

    assert command("deploy", perceptron, "--name", "m") == f"{server.url}/v2/models/m/infer\n"
    with ThreadPoolExecutor(1) as pool:
        try:
            caller = pool.submit(call)
            wait_until(lambda: seen)
            command("deploy", negate, "--name", "m")
            np.testing.assert_array_equal(server.infer("m", x=X), -X)
            wait_until(lambda: seen[-1] == "2")
            assert command("deployments", "rollback", "m") == "m is at version 1\n"
            wait_until(lambda: seen[-1] == "1")
        finally:
            done.set()
        caller.result()
    assert set(seen) == {"1", "2"}
    assert command("deployments").splitlines()[1].split()[:3] == ["m", "1", "running"]
    assert server.http.post("/api/deployments/m/rollback").status_code == 409
    command("deployments", "delete", "m")
    assert server.post("m", x=X).status_code == 404
    wait_until(lambda: not server.workers() and not folders(server))
    assert command("usage").splitlines()[1].split()[:3] == ["anonymous", "m", f"{len(seen) + 1:,}"]


def test_a_worker_is_there_only_while_it_is_needed(serve, negate):
    server = serve("--keep-alive", 0.3, "--price", 1000)
    assert server.deploy(negate, "m")["state"] == "idle"
    wait_until(lambda: not server.workers())
    assert server.usage("m") == []
    server.infer("m", x=X)
    (used,) = server.usage("m")
    assert used["seconds"] > 0 and used["cost"] == pytest.approx(1000 * used["seconds"])
    wait_until(lambda: not server.workers())
    assert server.shown("m")["state"] == "idle" and server.usage("m") == [used]


def test_a_stored_file_whose_rows_meet_is_served_unbatched(serve):
    """An earlier version accepted `batch="rows"` for `roll(x, 1, axis=0) * 2 + x`."""
    server = serve("--search", "0")
    path = Path(__file__).parents[1] / "fixtures/false-batch-v1.lumora"
    assert server.deploy(path, "rolled")["batch"] is None
    requests = [np.arange(4 * (1 + i % 2), dtype="f4").reshape(-1, 4) + 10 * i for i in range(8)]
    server.infer("rolled", x=requests[0])
    (worker,) = server.workers()
    with ThreadPoolExecutor(len(requests)) as pool:
        # While the worker is stopped, the requests pile up, so that it could join them.
        worker.suspend()
        try:
            answers = pool.map(lambda x: server.infer("rolled", x=x), requests)
            wait_until(lambda: server.shown("rolled")["queued"] == len(requests))
        finally:
            worker.resume()
        for x, answer in zip(requests, answers, strict=True):
            np.testing.assert_array_equal(answer, np.roll(x, 1, axis=0) * 2 + x)
    assert "rolled runs each request alone, since rows cannot be" in server.log.read_text()


def test_a_worker_that_cannot_start_tells_callers_no_path(serve, negate, tmp_path):
    (file := tmp_path / "my models" / negate.name).parent.mkdir()
    file.write_bytes(negate.read_bytes())
    server = serve(file)
    (worker,) = wait_until(lambda: len(found := server.workers()) == 1 and found)
    wait_until(lambda: server.post("negate", x=X).status_code == 200)
    file.unlink()
    worker.kill()
    wait_until(lambda: "cannot start" in server.post("negate", x=X).text)
    message = server.post("negate", x=X).json()["error"]
    assert file.name in message and "my models" not in message and tmp_path.name not in message
    assert str(file) in server.log.read_text()


def test_a_full_queue_a_killed_worker_and_a_hung_one(serve, negate):
    server = serve("--max-queue", 2, "--deadline", 3, negate)
    with ThreadPoolExecutor(2) as pool:
        (worker,) = wait_until(lambda: len(found := server.workers()) == 1 and found)
        worker.send_signal(signal.SIGSTOP)
        waiting = [pool.submit(server.post, "negate", x=X) for _ in range(2)]
        wait_until(lambda: server.shown("negate")["queued"] == 2)
        refused = server.post("negate", x=X)
        assert refused.status_code == 429 and int(refused.headers["Retry-After"]) >= 1
        worker.kill()
        for response in (x.result() for x in waiting):
            assert response.status_code == 503 and "signal 9" in response.json()["error"]
    wait_until(lambda: server.post("negate", x=X).status_code == 200)
    (worker,) = server.workers()
    worker.send_signal(signal.SIGSTOP)
    assert server.post("negate", x=X).status_code == 504
    wait_until(lambda: is_gone(worker))
    assert server.usage("negate")[0]["requests"] == 1


def test_a_server_that_is_killed_in_an_upload_loses_nothing(serve, negate, perceptron):
    server = serve()
    server.deploy(negate, "m")
    server.infer("m", x=X)
    used, workers, file = server.usage("m"), server.workers(), perceptron.read_bytes()
    host, port = server.url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port))) as upload:
        head = f"PUT /api/deployments/m HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(file)}"
        upload.sendall(f"{head}\r\n\r\n".encode() + file[:100])
        wait_until(lambda: len(folders(server)) == 2)
        server.process.kill()
    wait_until(lambda: all(map(is_gone, workers)))
    server = serve()
    assert server.usage("m") == used and len(folders(server)) == 1
    assert [x["version"] for x in server.shown("m")["versions"]] == [1]
    np.testing.assert_array_equal(server.infer("m", x=X), -X)


def test_the_budget_stops_an_idle_worker_and_refuses_a_large_model(serve, tmp_path):
    store(tmp_path / "data", first=1, second=1)
    server = serve("--memory", "120MiB")
    for name, other in (("first", "second"), ("second", "first")):
        server.infer(name, x=X)
        assert (server.shown(name)["state"], server.shown(other)["state"]) == ("running", "idle")
    table = np.ones(8 << 20, np.float32)
    lm.export(lm.compile(lambda i: lm.asarray(table)[i]), tmp_path / "wide.lumora", np.int32([1]))
    response = server.http.put(
        "/api/deployments/w", content=(tmp_path / "wide.lumora").read_bytes()
    )
    assert response.status_code == 413 and "--memory" in response.json()["error"]


@pytest.mark.slow
def test_a_deployment_is_tuned_while_idle_and_stays_so(serve, perceptron, weights):
    server = serve("--search", 2, device="cpu")
    assert server.deploy(perceptron, "m")["tuning"] == "waiting"
    expected = np.maximum(X @ weights[0], 0) @ weights[1]
    wait_until(lambda: server.shown("m")["tuning"] == "running")
    np.testing.assert_allclose(server.infer("m", x=X), expected, rtol=1e-5)
    assert server.shown("m")["tuning"] == "waiting"
    wait_until(lambda: server.shown("m")["tuning"] == "done")
    np.testing.assert_allclose(server.infer("m", x=X), expected, rtol=1e-5)
    (folder,) = folders(server)
    wait_until(lambda: not (folder / "plain").exists())
    assert server.usage("m")[0]["requests"] == 2
    server.stop()
    assert serve("--search", 2, device="cpu").shown("m")["tuning"] == "done"
