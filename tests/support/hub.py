"""A Hugging Face Hub on the loopback interface, for the real client to download from."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

NAME, COMMIT = "someone/tiny", "a" * 40


@contextmanager
def serving(folder, cache, monkeypatch):
    """Publish `folder` as NAME. This gives the list of the paths that are asked for."""
    requests = []

    def answer(path):
        if path.startswith(f"/api/models/{NAME}/tree/"):
            files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
            return json.dumps([_entry(folder, file) for file in files]).encode()
        if path.startswith(f"/api/models/{NAME}"):
            return json.dumps({"id": NAME, "sha": COMMIT}).encode()
        file = folder / path.partition(f"/{NAME}/resolve/{COMMIT}/")[2]
        return file.read_bytes() if file.is_file() else None

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(unquote(urlsplit(self.path).path))
            body = answer(requests[-1])
            self.send_response(404 if body is None else 200)
            if body is None:
                body = b""
                self.send_header("X-Error-Code", "RepoNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield requests
        finally:
            server.shutdown()


def _entry(folder, file):
    body = file.read_bytes()
    path, digest = file.relative_to(folder).as_posix(), hashlib.sha1(body).hexdigest()
    return {"type": "file", "path": path, "size": len(body), "oid": digest}
