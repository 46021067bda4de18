"""Departures, queues, slow readers and shutdown."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from harness import ENDLESS, GREETING, PATIENCE, TINY, EndlessServer, Server, filler, gist, user, wait_until


@pytest.fixture(scope="module")
def busy():
    limits = ["--max-queue", 1, "--keep-alive", 0.001, "--timeout", PATIENCE]
    with EndlessServer(TINY, "-np", 2, "-ub", 128, *limits) as server:
        yield server


@pytest.fixture
def slow(busy):
    with busy.slowed():
        yield


def wait_for(server, running, queued=0):
    wait_until(lambda: (server.metric("requests_processing"), server.metric("requests_deferred")) == (running, queued))


def prompt_progress(server):
    return max(slot["n_prompt_tokens_processed"] for slot in server.get("/slots").json if slot["is_processing"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.usefixtures("slow")
def test_leaving_ends_the_work(busy, stream):
    before = busy.metric("tokens_predicted_total")
    with closing(busy.send("POST", "/v1/completions", ENDLESS | {"stream": stream})):
        wait_for(busy, running=1)
    wait_for(busy, running=0)
    assert busy.metric("tokens_predicted_total") - before < 16384
    wait_until(lambda: busy.metric("pages_in_use") == 0)


@pytest.mark.usefixtures("slow")
def test_a_full_queue_refuses_and_leaving_it_frees_the_place(busy):
    with closing(busy.send("POST", "/completion", ENDLESS)), closing(busy.send("POST", "/completion", ENDLESS)):
        wait_for(busy, running=2)
        assert busy.get("/slots?fail_on_no_slot=1").status == 503
        with closing(busy.send("POST", "/completion", ENDLESS)):
            wait_for(busy, running=2, queued=1)
            refused = busy.post("/completion", ENDLESS)
            assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
            assert busy.get("/health").status == 200
        wait_for(busy, running=2)
    wait_for(busy, running=0)


@pytest.mark.usefixtures("slow")
def test_a_long_prompt_blocks_no_one_and_its_retry_goes_on(busy):
    body = {"messages": [user(filler(2000))], "max_tokens": 1}
    with closing(busy.send("POST", "/v1/chat/completions", body)):
        wait_for(busy, running=1)
        assert busy.answer("Hello") == GREETING
        wait_until(lambda: prompt_progress(busy) >= 1024)
        reached = prompt_progress(busy)
    wait_for(busy, running=0)
    with closing(busy.send("POST", "/v1/chat/completions", body | {"stream": True, "return_progress": True})) as retry:
        line = next(line for line in retry.getresponse() if b"prompt_progress" in line)
    assert json.loads(line.removeprefix(b"data: "))["prompt_progress"]["cache"] >= reached
    wait_for(busy, running=0)


@pytest.mark.parametrize(
    ("path", "key", "sign"),
    [
        ("/v1/chat/completions", "messages", b'"delta":{},'),
        ("/v1/messages", "messages", b"event: ping"),
        ("/v1/responses", "input", b"event: response.in_progress"),
    ],
)
@pytest.mark.usefixtures("slow")
def test_real_events_keep_a_long_prompt_alive(busy, path, key, sign):
    with closing(busy.send("POST", path, {key: [user(filler(2000, 5000))], "stream": True})) as connection:
        signs = (line for line in connection.getresponse() if sign in line)
        assert all(next(signs) for _ in range(3))
    wait_for(busy, running=0)


def test_a_client_that_reads_nothing_holds_up_no_one(busy):
    """With twenty rivals to each token, the reply is more than the sockets' buffers hold."""
    body = json.dumps(ENDLESS | {"stream": True, "logprobs": 20, "max_tokens": 600, "n": 4}).encode()
    before = busy.metric("requests_total")
    with socket.socket() as idler:
        idler.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        idler.connect(("127.0.0.1", busy.port))
        idler.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        wait_until(lambda: busy.metric("requests_total") == before + 4)
        assert busy.answer("Hello") == GREETING
        idler.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
        assert idler.makefile("rb").read().endswith(b"data: [DONE]\n\n")


def test_company_changes_no_text(tiny):
    def sample(seed):
        return tiny.answer("Write some Python.", temperature=1, seed=seed, max_tokens=40)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(sample, range(8))) == [sample(seed) for seed in range(8)]


def test_the_advertised_window_is_the_real_one():
    with Server(TINY, context=256) as server:
        context = server.get("/props").json["default_generation_settings"]["n_ctx"]
        assert server.get("/v1/models").json["data"][0]["meta"]["n_ctx"] == context == 256
        assert server.get("/v1/model").json["parameters"]["max_seq_len"] == context
        reply = server.chat("Hello", max_tokens=2**40, ignore_eos=True)
        assert (reply.usage.total_tokens, gist(reply).finish) == (context, "length")
        assert server.post("/completion", {"prompt": [5] * (context - 1)}).status == 200
        assert server.post("/completion", {"prompt": [5] * context}).status == 400


def test_sigterm_lets_short_replies_finish_and_ends_the_rest_with_an_error():
    with EndlessServer(TINY, "--drain", 2, "--spec", "off") as server, server.slowed(), server.connect():
        endless = server.send("POST", "/v1/completions", ENDLESS | {"stream": True}).getresponse()
        short = server.send("POST", "/v1/completions", ENDLESS | {"stream": True, "max_tokens": 5}).getresponse()
        server.process.send_signal(signal.SIGTERM)
        assert short.read().endswith(b"data: [DONE]\n\n")
        assert "shutting down" in json.loads(endless.read().split(b"data: ")[-1])["error"]["message"]
        assert server.process.wait(60) == 0
