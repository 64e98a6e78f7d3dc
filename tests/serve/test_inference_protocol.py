"""The Open Inference Protocol, through Triton's own client and by hand."""

import gzip
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from support.service import Server, wait_until

import lumora as lm

TABLE = np.arange(20, dtype=np.float32).reshape(10, 2)
TYPES = {"FP16": np.float16, "BF16": ml_dtypes.bfloat16, "BOOL": bool, "UINT8": np.uint8}


@pytest.fixture(scope="module")
def server(tmp_path_factory, perceptron):
    """`lookup` has its batch on the second axis of an output, and an input that has none."""
    folder, batch = tmp_path_factory.mktemp("protocol"), lm.Dim("batch", 8, buckets=())

    def lookup(ids, offsets, scale):
        return {"rows": (lm.asarray(TABLE)[ids] * scale + offsets[:, None]).T, "twice": ids * 2}

    compiled = lm.compile(lookup, dynamic={"ids": {0: batch}, "offsets": {0: batch}})
    example = np.zeros(2, np.int32), np.zeros(2, np.float32), np.ones((), np.float32)
    lm.export(compiled, folder / "lookup.lumora", *example, batch="batch")
    echo = lm.compile(lambda **given: given)
    lm.export(echo, folder / "echo.lumora", **{k: np.zeros(3, x) for k, x in TYPES.items()})
    server = Server(folder / "data", perceptron, folder / "lookup.lumora", folder / "echo.lumora")
    yield server
    server.stop()


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def test_tritons_client_reads_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.is_model_ready("tiny") and client.is_model_ready("tiny", "1")
    assert not client.is_model_ready("tiny", "2") and not client.is_model_ready("absent")
    inputs = client.get_model_metadata("tiny")["inputs"]
    assert inputs == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]
    assert client.get_model_config("tiny")["output"][0]["dims"] == [-1, 3]
    assert {x["name"] for x in client.get_model_repository_index()} == {"tiny", "lookup", "echo"}


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary_in, binary_out", [(True, None), (False, True), (True, False)])
def test_tritons_client_infers(client, weights, binary_in, binary_out, compression):
    x = np.random.default_rng(1).standard_normal((5, 4), np.float32)
    inputs = [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x, binary_in)]
    outputs = None if binary_out is None else [triton.InferRequestedOutput("output", binary_out)]
    result = client.infer(
        "tiny", inputs, outputs=outputs, request_id="7", request_compression_algorithm=compression
    )
    expected = np.maximum(x @ weights[0], 0) @ weights[1]
    np.testing.assert_allclose(result.as_numpy("output"), expected, rtol=1e-5, atol=1e-5)
    assert result.get_response()["id"] == "7"
    assert ("data" in result.get_output("output")) == (binary_out is False)


def test_tritons_client_gets_the_cause_of_an_error(client):
    x = triton.InferInput("x", (1, 5), "FP32").set_data_from_numpy(np.zeros((1, 5), np.float32))
    with pytest.raises(triton.InferenceServerException, match=r"float32\[batch, 4\]"):
        client.infer("tiny", [x])


@pytest.mark.parametrize("is_binary", [False, True])
def test_each_type_comes_back_as_it_went(server, is_binary):
    arrays = {name: np.array([0, 1, 2.5]).astype(dtype) for name, dtype in TYPES.items()}
    inputs = [
        {"name": name, "datatype": name, "shape": [3]}
        | ({"parameters": {"binary_data_size": x.nbytes}} if is_binary else {"data": x.tolist()})
        for name, x in arrays.items()
    ]
    text = json.dumps({"inputs": inputs}).encode()
    body = text + b"".join(x.tobytes() for x in arrays.values()) * is_binary
    headers = {"Inference-Header-Content-Length": str(len(text))}
    outputs = server.http.post("/v2/models/echo/infer", content=body, headers=headers).json()
    got = {x["name"]: (x["datatype"], x["data"]) for x in outputs["outputs"]}
    assert got == {name: (name, x.tolist()) for name, x in arrays.items()}


def request(**changes):
    good = {"name": "x", "shape": [1, 4], "datatype": "FP32", "data": [1, 2, 3, 4.5]}
    return json.dumps({"inputs": [good | changes]}).encode()


@pytest.mark.parametrize(
    "body, cause",
    [
        (b"", "not valid JSON"),
        (b"[]", "JSON object"),
        (b"[" * 100_000, "not valid JSON"),
        (request().decode().encode("utf-16"), "not UTF-8"),
        (b"{}", "inputs: Field required"),
        (b'{"inputs": []}', "'x' is missing"),
        (request(name="<b>"), "'<b>' is unknown"),
        (request(datatype="FP64"), "must be FP32"),
        (request(shape=[2, 4]), "has 4 elements"),
        (request(shape=[-1, 4]), "shape.0"),
        (request(shape=[0] + [2**39] * 4, data=[]), "has 0 elements"),
        (request(shape=[0, 4], data=[]), "batch"),
        (request(data=[[1, 2, 3], [4]]), "different lengths"),
        (request(data=[1, 2, 3, "4"]), "not all FP32"),
        (request(data=[1, 2, 3, 1e300]), "outside the range"),
        (request(data=None), "no data"),
        (request(parameters={"binary_data_size": 16}), "binary_data_size"),
        (request(parameters={"shared_memory_region": "a"}), "not implemented"),
        (request()[:-1] + b', "outputs": [{"name": "y"}]}', "cannot give the output 'y'"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_request_names_its_cause(server, body, cause):
    response = server.http.post("/v2/models/tiny/infer", content=body)
    assert response.status_code == 400 and cause in response.json()["error"]


def test_a_request_as_an_editor_saves_it_is_the_same(server):
    saved = b"\xef\xbb\xbf" + request(data=[[1, 2, 3, 4.5]]).replace(b", ", b",\r\n") + b"\r\n"
    clean, other = (
        server.http.post("/v2/models/tiny/infer", content=x) for x in (request(), saved)
    )
    assert clean.status_code == 200 and clean.json() == other.json()


def test_bodies_are_bounded(server):
    large, path = bytes((64 << 20) + 1), "/v2/models/tiny/infer"
    packed = {"content": gzip.compress(large, 1), "headers": {"Content-Encoding": "gzip"}}
    for sent in ({"content": large}, {"content": iter([large])}, packed):
        response = server.http.post(path, **sent)
        assert response.status_code == 413 and "64 MiB" in response.json()["error"]


def sample(server, name, deployment):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (x for family in families for x in family.samples if x.name == name)
    return sum(x.value for x in samples if x.labels["deployment"] == deployment)


def test_requests_share_a_call_and_a_bad_one_fails_alone(server):
    ids = [[1], [2, 3], [99], [4], [5], [6, 7], [8], [9] * 8]
    scales = [1, 1, 1, 1, 2, 1, 1, 1]
    offsets = [np.full(len(x), i, np.float32) for i, x in enumerate(ids)]
    offsets[5], offsets[6] = offsets[6], offsets[5]  # Each is wrong, and their sum is right.

    def post(i):
        arrays = dict(ids=np.int32(ids[i]), offsets=offsets[i], scale=np.float32(scales[i]))
        return server.post("lookup", **arrays)

    workers = server.workers()
    with ThreadPoolExecutor(len(ids)) as pool:
        try:
            for worker in workers:
                worker.send_signal(signal.SIGSTOP)
            responses = pool.map(post, range(len(ids)))
            wait_until(lambda: server.shown("lookup")["queued"] == len(ids))
        finally:
            for worker in workers:
                worker.send_signal(signal.SIGCONT)
        responses = list(responses)
    assert [x.status_code for x in responses] == [200, 200, 400, 200, 200, 400, 400, 200]
    assert "outside its axis" in responses[2].json()["error"]
    for i in (0, 1, 3, 4, 7):
        rows, twice = responses[i].json()["outputs"]
        expected = (TABLE[ids[i]] * scales[i] + i).T
        np.testing.assert_array_equal(np.reshape(rows["data"], rows["shape"]), expected)
        assert twice["data"] == [2 * x for x in ids[i]]
    assert sample(server, "lumora_batch_size_sum", "lookup") > 5
    assert sample(server, "lumora_requests_total", "lookup") == 8
    (used,) = server.usage("lookup")
    assert used["requests"] == 5
    assert used["seconds"] == pytest.approx(
        sample(server, "lumora_execution_seconds_total", "lookup")
    )


def test_a_model_from_the_command_line_cannot_be_changed(server):
    assert server.http.delete("/api/deployments/tiny").status_code == 409
    assert server.http.put("/api/deployments/tiny", content=b"").status_code == 409
