"""A real server in a process of its own, and what tests ask of it."""

import json
import re
import subprocess
import sys
import time
from contextlib import suppress

import httpx2
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families


def wait_until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, data, *flags):
        self.data, flags = data, [str(flag) for flag in flags]
        self.log = data.with_suffix(".log")
        command = [sys.executable, "-m", "lumora", "serve", "--port", "0", "--data", data, *flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log)
        self.url = wait_until(self._announced, 600)
        keys = [flags[flags.index(x) + 1] for x in ("--admin-key", "--api-key") if x in flags]
        headers = {"Authorization": f"Bearer {keys[0]}"} if keys else {}
        limits = httpx2.Limits(max_connections=None)
        self.http = httpx2.Client(
            base_url=self.url, headers=headers, timeout=300, trust_env=False, limits=limits
        )

    def _announced(self):
        assert self.process.poll() is None, self.log.read_text()
        return (found := re.search(r"Serving on (\S+)\n", self.log.read_text())) and found[1]

    def deploy(self, path, name):
        response = self.http.put(f"/api/deployments/{name}", content=path.read_bytes())
        assert response.status_code == 200, response.text
        return response.json()

    def post(self, name, headers=None, **arrays):
        inputs = [
            {"name": label, "shape": x.shape, "data": x.tolist()}
            | {"datatype": x.dtype.name.upper().replace("FLOAT", "FP")}
            for label, x in arrays.items()
        ]
        body = json.dumps({"inputs": inputs})
        return self.http.post(f"/v2/models/{name}/infer", content=body, headers=headers)

    def infer(self, name, **arrays):
        response = self.post(name, **arrays)
        assert response.status_code == 200, response.text
        output = response.json()["outputs"][0]
        return np.reshape(output["data"], output["shape"])

    def shown(self, name):
        return self.http.get(f"/api/deployments/{name}").json()

    def usage(self, name):
        rows = self.http.get("/api/usage").json()["usage"]
        return [row for row in rows if row["deployment"] == name]

    def metric(self, name, deployment):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        wanted = f"lumora_{name}", {"deployment": deployment}
        return sum(x.value for family in families for x in family.samples if x[:2] == wanted)

    def openai(self):
        import openai

        key = self.http.headers.get("Authorization", "none").split()[-1]
        http = httpx2.Client(trust_env=False, timeout=300)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=http
        )

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def stop(self):
        with suppress(ProcessLookupError):
            self.process.terminate()
        self.process.wait(60)
        self.http.close()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()
