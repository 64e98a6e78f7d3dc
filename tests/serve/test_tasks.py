"""One server for embedding, reranking and classifying, straight from checkpoints' folders."""

import base64
import io
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from support.browser import chromium, tab
from support.service import Server
from support.tiny_families import (
    assert_agrees,
    edit,
    picture,
    save_bert,
    save_relative,
    save_resnet,
)

import lumora as lm

QUERY, DOCUMENTS = "a cat", ["the dogs ran", "a cat sat on the mat .", "a", "a dog"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tasks")


@pytest.fixture(scope="module")
def server(folder):
    embedder = save_bert(folder / "embedder")
    edit(embedder / "config_sentence_transformers.json", prompts={"query": "query : "})
    edit(embedder / "1_Pooling/config.json", include_prompt=False)
    reranker = save_relative(folder / "reranker", "bert", ["LABEL_0"])
    moods = save_relative(folder / "moods", "distilbert", ["sad", "calm", "glad"])
    # --context and --quantize are for language models, and so do not stop these.
    flags = "--device", "reference", "--admin-key", "secret", "--search", 0, "--context", 8
    server = Server(
        folder / "data", embedder, reranker, moods, save_resnet(folder / "pets"), *flags
    )
    yield server
    server.stop()


def post(server, path, **fields):
    response = server.http.post(path, json=fields)
    assert response.status_code == 200, response.text
    return response.json()


def data_url(image):
    image.save(file := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def test_embeddings_with_prompts_and_fewer_dimensions(server, folder):
    peer, client = SentenceTransformer(str(folder / "embedder"), device="cpu"), server.openai()
    prompts = [{}, {"prompt_name": "query"}, {"prompt": "the dog : "}] * 2

    def embed(given):
        return client.embeddings.create(
            model="embedder", input=DOCUMENTS, dimensions=5, extra_body=given
        )

    with ThreadPoolExecutor(len(prompts)) as pool:
        for given, answer in zip(prompts, pool.map(embed, prompts), strict=True):
            expected = peer.encode(DOCUMENTS, truncate_dim=5, normalize_embeddings=True, **given)
            assert_agrees(np.array([x.embedding for x in answer.data]), expected)
    with pytest.raises(openai.BadRequestError, match="vectors have 16") as caught:
        client.embeddings.create(model="embedder", input="a", dimensions=17)
    assert caught.value.param == "dimensions"


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking(server, folder, path):
    peer = CrossEncoder(str(folder / "reranker"), device="cpu")
    expected = peer.rank(QUERY, DOCUMENTS, return_documents=True)
    answer = post(server, path, query=QUERY, documents=DOCUMENTS)
    assert [x["index"] for x in answer["results"]] == [x["corpus_id"] for x in expected]
    scores = np.array([x.pop("relevance_score") for x in answer["results"]])
    assert_agrees(scores, [x["score"] for x in expected])
    assert answer["model"] == "reranker" and set(answer["results"][0]) == {"index"}
    tokens = peer.tokenizer([(QUERY, x) for x in DOCUMENTS]).input_ids
    assert answer["usage"]["total_tokens"] == sum(map(len, tokens))
    objects = [{"text": x} for x in DOCUMENTS]
    answer = post(server, path, query=QUERY, documents=objects, top_n=2, return_documents=True)
    assert [x["document"]["text"] for x in answer["results"]] == [x["text"] for x in expected[:2]]


def test_many_documents_and_a_huge_one(server, folder):
    documents = [*DOCUMENTS * 20, "the dog " * 20_000]
    expected = CrossEncoder(str(folder / "reranker"), device="cpu").predict(
        [(QUERY, x) for x in documents]
    )
    results = post(server, "/v1/rerank", query=QUERY, documents=documents, truncate=True)["results"]
    assert_agrees(
        np.array([x["relevance_score"] for x in results]), expected[[x["index"] for x in results]]
    )
    assert sorted(x["index"] for x in results) == list(range(81))


def test_classifying_texts_is_metered(server, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "moods")
    peer = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "moods")
    inputs = [*DOCUMENTS, (QUERY, "a dog")]
    with torch.no_grad():
        logits = peer(**(batch := tokenizer(inputs, padding=True, return_tensors="pt"))).logits
    before = server.metric("input_tokens_total", "moods")
    answer = post(server, "/classify", model="moods", input=inputs)
    assert_agrees(np.array([x.pop("probs") for x in answer["data"]]), logits.softmax(-1))
    assert answer["data"] == [
        {"index": i, "label": peer.config.id2label[best], "num_classes": 3}
        for i, best in enumerate(logits.argmax(-1).tolist())
    ]
    metered = server.metric("input_tokens_total", "moods") - before
    assert answer["usage"]["prompt_tokens"] == metered == batch.attention_mask.sum()
    raw = post(server, "/classify", model="moods", input=DOCUMENTS[0], use_activation=False)
    assert_agrees(np.array(raw["data"][0]["probs"]), logits[0])


def test_classifying_images(server, folder):
    images = [picture(), picture(20, 50)]
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(folder / "pets")
    peer = transformers.ResNetForImageClassification.from_pretrained(folder / "pets")
    with torch.no_grad():
        logits = peer(**processor(images, return_tensors="pt")).logits
    data = post(server, "/classify", model="pets", input=list(map(data_url, images)))["data"]
    assert_agrees(np.array([x["probs"] for x in data]), logits.softmax(-1))
    assert data[1]["label"] == peer.config.id2label[int(logits[1].argmax())]


@pytest.mark.parametrize(
    ("path", "fields", "param", "message"),
    [
        ("/v1/rerank", {"documents": []}, "documents", "at least 1"),
        ("/v1/rerank", {"documents": [1]}, "documents.0", "valid"),
        ("/v1/rerank", {"documents": ["a", "a " * 30]}, "documents", "[1] ('a a"),
        ("/v1/rerank", {"max_tokens_per_doc": 9}, "max_tokens_per_doc", "not implemented"),
        ("/v1/rerank", {"model": "moods"}, "model", "These do: ['reranker']"),
        ("/classify", {}, "model", "['reranker', 'moods', 'pets']"),
        ("/classify", {"model": "moods", "input": []}, "input", "1 to 2048"),
        ("/classify", {"model": "moods", "input": "a " * 30}, "input", "has 32 tokens"),
        ("/classify", {"model": "pets", "input": "cat.png"}, "input", "fetches no URL"),
        ("/classify", {"model": "pets", "input": "data:;base64,AAAA"}, "input", "not an image"),
        ("/v1/embeddings", {"prompt_name": "x"}, "prompt_name", "choose one of query"),
        ("/v1/embeddings", {"prompt": "a " * 20}, "prompt", "has 21 tokens"),
        ("/v1/embeddings", {"prompt": "a", "input": [5]}, "input", "take no prompt"),
    ],
)
def test_mistakes_name_their_field(server, path, fields, param, message):
    valid = {"query": QUERY, "documents": DOCUMENTS} if "rerank" in path else {"input": "a"}
    response = server.http.post(path, json=valid | fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == param
    assert message in response.json()["error"]["message"]


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/classify"])
def test_a_key_is_needed(server, path):
    assert server.http.post(path, headers={"Authorization": "Bearer no"}).status_code == 401


def test_an_exported_reranker_answers_both_texts_and_tensors(server, folder):
    lm.export(lm.models.load(folder / "reranker", device="reference"), folder / "file.lumora")
    assert server.deploy(folder / "file.lumora", "file")["routes"] == [
        "infer",
        "rerank",
        "classify",
    ]
    ours, theirs = (
        post(server, "/v1/rerank", model=x, query=QUERY, documents=DOCUMENTS)["results"]
        for x in ("file", "reranker")
    )
    server.http.delete("/api/deployments/file")
    assert ours == theirs


def test_the_command_that_the_page_shows_for_each_kind_works(server, folder):
    picture().save(folder / "photo.jpg")
    script = """async (deployment) => {
        const { endpoint } = await import("/page/endpoint.js");
        return endpoint(deployment, { keyless: false })[1].querySelector("pre").textContent;
    }"""
    fields = {"embedder": "embedding", "reranker": "relevance_score", "moods": "probs"}
    variables = os.environ | {"LUMORA_API_KEY": "secret", "no_proxy": "*"}
    with chromium() as browser, tab(browser) as page:
        page.goto(server.url)
        for name, field in (fields | {"pets": "probs"}).items():
            command = ["sh", "-c", page.evaluate(script, server.shown(name))]
            output = subprocess.run(command, env=variables, cwd=folder, capture_output=True).stdout
            answer = json.loads(output)
            assert answer["model"] == name and field in answer.get("data", answer.get("results"))[0]
