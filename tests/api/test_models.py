"""Loading, unloading and switching among the models of a folder."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from harness import GREETING, TINY, Server, user, wait_until


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("models")
    for name in ("alpha", "Beta"):
        (path / name).symlink_to(TINY)
    (path / "broken").mkdir()
    shutil.copy(TINY / "config.json", path / "broken")
    (path / "mmproj-alpha.gguf").touch()
    return path


def states(server):
    return {model["id"]: model["status"]["value"] for model in server.get("/models").json["data"]}


def served_by(server, model):
    reply = server.call("/v1/chat/completions", model=model, messages=[user("Hello")], temperature=0)
    assert reply["choices"][0]["message"]["content"] == GREETING
    return reply["model"]


def test_requests_choose_the_model(folder):
    with Server("--models-dir", folder) as server:
        assert states(server) == {"Beta": "unloaded", "alpha": "unloaded", "broken": "unloaded"}
        assert server.post("/v1/completions", {"prompt": "a"}).json["error"]["param"] == "model"
        names = ["alpha", "Beta"] * 3
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(lambda name: served_by(server, name), names)) == names
        assert [served_by(server, name) for name in ("beta", "gpt-4o", "../alpha")] == ["Beta"] * 3
        assert server.post("/v1/completions", {"model": "broken", "prompt": "a"}).status == 400
        assert states(server) == {"Beta": "loaded", "alpha": "unloaded", "broken": "unloaded"}


def test_a_switch_waits_for_running_requests(folder):
    with Server(folder / "alpha", "--models-dir", folder) as server:
        body = {"prompt": "def", "ignore_eos": True, "max_tokens": 300, "stream": True}
        with closing(server.send("POST", "/completion", body)) as running:
            stream = running.getresponse()
            assert served_by(server, "Beta") == "Beta"
            assert b'"tokens_predicted":300' in stream.read()


def test_the_load_and_unload_routes(folder):
    with Server("--models-dir", folder) as server, closing(server.send("GET", "/models/sse")) as watcher:
        changes = watcher.getresponse()
        assert server.call("/models/load", model="alpha") == {"success": True}
        assert b"alpha" in next(line for line in changes if b'"loaded"' in line)
        assert server.post("/models/load", {"model": str(TINY)}).status == 404
        server.call("/models/unload", model="Beta")
        assert states(server)["alpha"] == "loaded"
        server.call("/v1/model/unload")
        assert states(server)["alpha"] == "unloaded" and server.get("/health").status == 200

        loaded = server.post("/v1/model/load", {"model_name": "Beta", "max_seq_len": 512, "cache_mode": "6,4"})
        assert loaded.events[-1]["status"] == "finished"
        card = server.get("/v1/model").json
        assert (card["id"], card["parameters"]["max_seq_len"], card["parameters"]["cache_mode"]) == ("Beta", 512, "6,4")
        assert server.openai.models.retrieve("alpha").id == "alpha"


def test_an_idle_model_sleeps_and_wakes():
    with Server(TINY, "--sleep-idle-seconds", 1, "--alias", "dozy") as server:
        wait_until(lambda: states(server) == {"dozy": "sleeping"})
        assert server.get("/props").json["is_sleeping"]
        assert served_by(server, "any") == "dozy"
