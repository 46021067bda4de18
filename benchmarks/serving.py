"""A server of the program's own on a free loopback port, for benchmarks that are its clients."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def serve(program: str, *arguments: str) -> Iterator[str]:
    """Gives the address once the model is ready."""
    with subprocess.Popen([program, "serve", *arguments, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            log = ""
            while not (ready := re.search(r"is ready.* at (http://\S+)", log)):
                log += server.stderr.readline() or sys.exit(log)
            yield ready[1]
        finally:
            server.terminate()


def post(url: str, path: str, body: bytes) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        sys.exit(response.read().decode())
    return response


def timed(url: str, path: str, fields: dict[str, Any]) -> tuple[float, dict[str, int]]:
    """The seconds and the usage of a whole, unstreamed request that no cache helps."""
    sampling = {"temperature": 1, "top_k": 20, "top_p": 0.95, "ignore_eos": True, "cache_prompt": False}
    body = json.dumps(sampling | fields).encode()
    start = time.perf_counter()
    reply = post(url, path, body).read()
    return time.perf_counter() - start, json.loads(reply)["usage"]
