"""Who may use the server, and the stated limits."""

import contextlib
import copy
import http.client
import json
import random
import socket

import anthropic
import openai
import pytest
from harness import GREETING, TINY, WEATHER, Server, chat_tools, run, user, wait_until
from pictures import data_url, picture_part, square

HELLO = {"messages": [user("Hello")], "max_tokens": 1}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "pages.example"}, 403),
        ({"Host": "127.0.0.1.pages.example"}, 403),
        ({"Host": "pages.example", "Origin": "http://pages.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Origin": "https://pages.example"}, 403),
        ({"Origin": "http://localhost.pages.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_foreign_pages_are_refused(tiny, headers, status):
    reply = tiny.post("/v1/chat/completions", HELLO, headers)
    assert reply.status == status
    assert reply.headers["Access-Control-Allow-Origin"] == (headers.get("Origin") if status == 200 else None)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.txt"
    keys.write_bytes(b"\xef\xbb\xbffirst \r\n\r\n# a comment\r\nsecond")
    allowed = ["--allow-origin", "https://Pages.example/", "--allow-host", "proxy.example"]
    limits = ["--max-body", "1M", "--timeout", 1]
    with Server(TINY, "--api-key-file", keys, "--admin-key", "boss", *allowed, *limits, key="first") as server:
        yield server


def test_keys(guarded):
    assert guarded.answer("Hello") == GREETING
    assert guarded.anthropic.with_options(api_key="second").messages.count_tokens(model="any", messages=[user("Hi")])
    with pytest.raises(openai.AuthenticationError):
        guarded.openai.with_options(api_key="firstfirst").models.list()
    with pytest.raises(anthropic.AuthenticationError):
        guarded.anthropic.with_options(api_key="# a comment").messages.create(model="any", **HELLO)
    stranger = {"Authorization": "Bearer "}
    assert [guarded.get(path, stranger).status for path in ("/health", "/", "/props", "/slots", "/metrics")] == [
        *(200, 200),
        *(401, 401, 401),
    ]
    assert guarded.post("/models/load", {"model": "tiny"}).status == 401
    assert guarded.post("/models/load", {"model": "tiny"}, {"x-admin-key": "boss"}).status == 200


def test_a_key_from_the_environment():
    with Server(TINY, environment={"PERGOLA_API_KEY": "secret"}) as server:
        assert [server.get("/props", {"x-api-key": key}).status for key in ("secret", "guess")] == [200, 401]


def test_allowed_origins_and_hosts(guarded):
    headers = {"Origin": "https://pages.example", "Access-Control-Request-Headers": "authorization"}
    preflight = guarded.request("OPTIONS", "/v1/chat/completions", None, headers | {"Authorization": ""})
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    assert guarded.get("/props", {"Host": "proxy.example:443"}).status == 200
    assert guarded.get("/props", {"Origin": "http://pages.example"}).status == 403


def test_an_open_address_needs_a_key():
    refused = run("serve", TINY, "--host", "0.0.0.0", "--port", 0)
    assert refused.returncode == 1 and "--api-key" in refused.stderr and "listening" not in refused.stderr
    assert "empty" in run("serve", TINY, "--api-key", "").stderr


def test_no_address_in_a_request_is_fetched(tiny):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        address = f"http://127.0.0.1:{mock.getsockname()[1]}/a.png"
        reply = tiny.post("/v1/chat/completions", {"messages": [user([picture_part(address)])]})
        assert reply.status == 400 and "fetches no addresses" in reply.text
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()


def test_prompts_stay_out_of_the_log():
    with Server(TINY, "--verbose") as server:
        for ending in ("", " again"):
            server.chat("Repeat: private words" + ending, max_tokens=20)
        server.post("/v1/chat/completions", {"messages": "private words"})
        server.post("/v1/chat/completions", b'{"messages": "private words')
        server.chat("Hello", regex_pattern="(?=private)a", max_tokens=1)
        assert "private" not in server.log + server.get("/slots").text


def test_body_limits(guarded):
    assert guarded.post("/tokenize", {"content": "x" * 2**21}).status == 413
    connection = http.client.HTTPConnection("127.0.0.1", guarded.port)
    connection.request("POST", "/tokenize", (b" " * 2**16 for _ in range(32)), {"x-api-key": "first"})
    assert connection.getresponse().status == 413
    assert guarded.post("/tokenize", None, {"Content-Length": str(2**60)}).status == 413
    assert guarded.post("/tokenize", b"{", {"Content-Length": "100"}).status == 408
    assert guarded.get("/props", {"Cookie": "x" * 70000}).status == 431


def test_large_requests_that_users_do_send(tiny):
    screenshot = picture_part(data_url(square("red") + bytes(22_000_000)))
    metadata = dict.fromkeys(map(str, range(200_000)), 0)
    assert (
        tiny.post("/v1/chat/completions", HELLO | {"messages": [user([screenshot])], "metadata": metadata}).status
        == 200
    )


def test_the_connection_limit():
    with Server(TINY, "--max-connections", 4) as server:
        with contextlib.ExitStack() as stack:
            last = [stack.enter_context(server.connect()) for _ in range(5)][-1]
            assert last.recv(12) == b"HTTP/1.1 503"
        wait_until(server._ready)


def test_plain_http_manners(tiny):
    assert tiny.get("/absent").status == 404
    assert tiny.get("/v1/chat/completions").headers["Allow"] == "POST"
    assert tiny.request("HEAD", "/").status == 200
    with tiny.connect() as connection, connection.makefile("rb") as replies:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 15\r\n\r\n")
        assert replies.readline() == b"HTTP/1.1 100 Continue\r\n"
        connection.sendall(b'{"content":"a"}GET /health HTTP/1.1\r\n\r\nnot HTTP\r\n\r\n')
        rest = replies.read()
    assert rest.count(b"HTTP/1.1 200") == 2 and b"HTTP/1.1 400" in rest


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from places(inner)


CALL = {"id": "a", "call_id": "a", "name": "get_weather"}
SETTINGS = {"stream": True, "stop": ["x"], "logit_bias": [[5, 1]], "seed": 1, "n": 1, "reasoning": {"max_tokens": 1}}
SAMPLES = {
    "/v1/chat/completions": {
        "messages": [
            user([{"type": "text", "text": "Hi"}, picture_part(data_url(square("red")))]),
            {"role": "assistant", "tool_calls": [{"id": "a", "function": CALL | {"arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "a", "content": "3 C"},
        ],
        "tools": chat_tools(WEATHER),
        "tool_choice": {"type": "function", "function": CALL},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Hi"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "input": {}} | CALL]},
            user([{"type": "tool_result", "tool_use_id": "a", "content": "3 C"}]),
        ],
        "tools": [CALL | {"input_schema": WEATHER["parameters"]}],
    },
    "/v1/responses": {
        "input": [user("Hi"), {"type": "custom_tool_call", "input": "x"} | CALL],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c", "format": {}}]}],
        "text": {"format": {"type": "json_schema", "schema": WEATHER["parameters"]}},
    },
    "/v1/completions": {"prompt": [[1, "a"], "b"], "logprobs": 1, "min_tokens": 1, "banned_strings": ["a"]},
}


@pytest.mark.parametrize("path", SAMPLES)
def test_no_wrong_value_is_a_server_error(tiny, path):
    values = [None, True, -1, 0, 1.5, 1e300, 2**64 - 1, "", "\0", "<|im_end|>", [], [[]], [None], {}, {"type": 1}]
    chooser = random.Random(1)
    for _ in range(80):
        body = copy.deepcopy(SAMPLES[path] | SETTINGS)
        container, key = chooser.choice(list(places(body)))
        container[key] = chooser.choice(values)
        reply = tiny.post(path, body | {"max_tokens": 2})
        assert reply.status in (200, 400), (json.dumps(body), reply.text)
        assert reply.status == 400 or not ("api_error" in reply.text or "response.failed" in reply.text), body
