"""Past each stated limit there is a refusal, from a server with little memory and time to spare."""

import contextlib
import resource

import pytest
from harness import GREETING, PATIENCE, TINY, Server, user, wait_until

SPARE_BYTES = 1 << 30
HELLO = {"messages": [user("Hello")], "max_tokens": 1}


@contextlib.contextmanager
def capped_server(*arguments):
    with Server(TINY, "--devices", "cpu", "-t", 1, *arguments) as server:
        most = server.memory("VmData") + SPARE_BYTES
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (most, most))
        resource.prlimit(server.process.pid, resource.RLIMIT_CPU, (PATIENCE, PATIENCE))
        yield server
        assert server.answer("Hello") == GREETING


@pytest.fixture(scope="module")
def capped():
    with capped_server() as server:
        yield server


@pytest.mark.parametrize(
    ("value", "cause"),
    [(b"[" * 10**6, "nested more than 128"), (b"[" + b"0," * 4_000_000 + b"0]", "4000000 values")],
    ids=["depth", "size"],
)
def test_json_limits(capped, value, cause):
    reply = capped.post("/v1/chat/completions", b'{"messages":%b}' % value)
    assert reply.status == 400 and cause in reply.text


def test_more_text_than_any_context_holds_is_an_overflow_at_once(capped):
    text = "a " * 9_000_000
    for path, body in (("/v1/chat/completions", {"messages": [user(text)]}), ("/completion", {"prompt": text})):
        error = capped.post(path, body).json["error"]
        assert error["code"] == "context_length_exceeded"
        assert error["n_prompt_tokens"] < 5_000_000, "an estimate, as counting would give twice that"


@pytest.mark.parametrize(
    ("field", "make", "most"),
    [
        ("stop", lambda count: [f"stop {i}" for i in range(count)], 1024),
        ("stop", lambda count: "x" * count, 1024),
        ("banned_strings", lambda count: [f"ban {i}" for i in range(count)], 1024),
        ("logit_bias", lambda count: [[5, 0]] * count, 8192),
        ("n", int, 128),
        ("grammar", lambda count: 'root ::= "a" #'.ljust(count, "x"), 256 << 10),
    ],
)
def test_a_field_is_taken_up_to_its_limit(capped, field, make, most):
    assert capped.post("/v1/chat/completions", HELLO | {field: make(most)}).status == 200
    reply = capped.post("/v1/chat/completions", HELLO | {field: make(most + 1)})
    assert (reply.status, reply.json["error"]["param"]) == (400, field) and str(most) in reply.text


def test_a_schema_past_its_limit_is_loosened(capped):
    parts = {str(i): {"type": "string"} for i in range(100_000)}
    schema = {"type": "array", "items": {"$ref": "#/$defs/0"}, "$defs": parts}
    assert capped.answer("Hello", json_schema=schema, max_tokens=1).startswith("[")
    assert "too large to enforce" in capped.log


def test_bans_that_leave_no_token_are_the_requests_fault(capped):
    body = HELLO | {"grammar": 'root ::= "1"', "enable_thinking": False, "max_tokens": 5}
    for field, value in (("banned_strings", ["1"]), ("logit_bias", [["1", False]])):
        reply = capped.post("/v1/chat/completions", body | {field: value})
        assert (reply.status, reply.json["error"]["param"]) == (400, field)


def test_millions_of_pieces(capped):
    reply = capped.post("/tokenize", {"content": "1" * 6_000_000, "with_pieces": True})
    assert reply.status == 200 and reply.text.count('"piece":"1"') == 6_000_000


def test_all_bodies_together():
    head = b"POST /tokenize HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % (128 << 20)

    def announce(connection):
        connection.sendall(head)
        return connection.recv(12)

    with capped_server() as server:
        with contextlib.ExitStack() as stack:
            answers = [announce(stack.enter_context(server.connect())) for _ in range(9)]
        assert answers == [b"HTTP/1.1 100"] * 8 + [b"HTTP/1.1 503"]
        wait_until(lambda: server.post("/tokenize", {"content": "a"}).status == 200)


def test_a_templates_work(tmp_path):
    (tmp_path / "template.jinja").write_text(
        "{% set text = messages[-1].content %}"
        "{% if text == 'steps' %}{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}"
        "{% elif text == 'output' %}{% set long = 'a' * 100000 %}{% for a in range(9999) %}{{ long }}{% endfor %}"
        "{% endif %}" + (TINY / "chat_template.jinja").read_text()
    )
    with capped_server("--chat-template-file", tmp_path / "template.jinja") as server:
        for text, cause in (("steps", "too many steps"), ("output", "a text of more than")):
            reply = server.post("/v1/chat/completions", {"messages": [user(text)]})
            assert reply.status == 400 and cause in reply.text
