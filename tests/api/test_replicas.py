"""Two servers behind nginx, with the configuration that Pergola ships."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess

import openai
import pytest
from harness import GREETING, PATIENCE, ROOT, TINY, EndlessServer, user, wait_until

NGINX = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")
pytestmark = pytest.mark.skipif(NGINX is None, reason="nginx is not installed")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def nginx(folder, replicas):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    site = (ROOT / "packaging/nginx.conf").read_text()
    for shipped, ours in {8080: port, 8081: replicas[0].port, 8082: replicas[1].port}.items():
        assert site.count(f"127.0.0.1:{shipped}") == 1
        site = site.replace(f"127.0.0.1:{shipped}", f"127.0.0.1:{ours}")
    places = "".join(
        f"{kind}_temp_path {folder}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    main = f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; {places}\n{site} }}"
    (folder / "nginx.conf").write_text(main)
    with subprocess.Popen([NGINX, "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=PATIENCE)
        finally:
            process.terminate()


@pytest.fixture
def pair(tmp_path):
    """The replicas by the names that their replies carry, and a client of the proxy."""
    with contextlib.ExitStack() as stack:
        options = ("--drain", 0, "--reasoning", "off")
        replicas = {name: stack.enter_context(EndlessServer(TINY, "-a", name, *options)) for name in "ab"}
        yield replicas, stack.enter_context(nginx(tmp_path, list(replicas.values())))


def chat(proxy, headers, messages=None):
    reply = proxy.chat.completions.create(
        model="any", messages=messages or [user("Hello")], temperature=0, max_tokens=30, extra_headers=headers
    )
    assert messages or reply.choices[0].message.content == GREETING
    return reply


def one_for_each(proxy, header):
    """Headers for a conversation on each replica."""
    found = {}
    for number in range(64):
        headers = {header: f"conversation-{number}"}
        found[chat(proxy, headers).model] = headers
        if len(found) == 2:
            return found
    pytest.fail("every conversation went to one replica")


def test_a_conversation_stays_on_its_replica(pair):
    _, proxy = pair
    for header in ("X-Session-Id", "session_id", "X-Api-Key"):
        for name, headers in one_for_each(proxy, header).items():
            history, known = [], 0
            for turn in range(3):
                history.append(user(f"Count to {turn + 3}."))
                reply = chat(proxy, headers, history)
                assert reply.model == name and reply.usage.prompt_tokens_details.cached_tokens >= known
                history.append(reply.choices[0].message)
                known = reply.usage.prompt_tokens - 8  # The opening of a reply is rendered otherwise in a history.


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_the_requests_of_a_replica_that_ends_go_to_the_other(pair, ending):
    replicas, proxy = pair
    headers = one_for_each(proxy, "X-Session-Id")
    replicas["a"].exit_status = -ending if ending == signal.SIGKILL else 0
    body = b'{"prompt": "def", "ignore_eos": true, "temperature": 1}'
    address = (proxy.base_url.host, proxy.base_url.port)
    with replicas["a"].slowed(), replicas["b"].slowed(), socket.create_connection(address, PATIENCE) as client:
        start = f"POST /v1/completions HTTP/1.0\r\nHost: localhost\r\nX-Session-Id: {headers['a']['X-Session-Id']}\r\n"
        client.sendall(start.encode() + b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        wait_until(lambda: replicas["a"].metric("requests_processing") == 1)
        replicas["a"].process.send_signal(ending)
        replicas["a"].process.wait(PATIENCE)
        wait_until(lambda: replicas["b"].metric("requests_processing") == 1)
        # Leaving the proxy cancels the request behind it.
        client.close()
        wait_until(lambda: replicas["b"].metric("requests_processing") == 0)
    assert [chat(proxy, headers[name]).model for name in "abab"] == ["b"] * 4


def test_streams_flow_and_foreign_pages_are_still_refused(pair):
    replicas, proxy = pair
    request = {"model": "any", "messages": [user("Hello")], "extra_body": {"ignore_eos": True}}
    with (
        replicas["a"].slowed(),
        replicas["b"].slowed(),
        proxy.chat.completions.create(**request, stream=True) as endless,
    ):
        assert next(endless).choices[0].finish_reason is None
        # The first event can leave before the engine has counted the request.
        wait_until(lambda: sum(replica.metric("requests_processing") for replica in replicas.values()) == 1)
    assert chat(proxy, {"Origin": f"http://127.0.0.1:{proxy.base_url.port}"}).model in "ab"
    for header in ({"Host": "rebound.example"}, {"Origin": "https://other.example"}):
        with pytest.raises(openai.PermissionDeniedError):
            chat(proxy, header)
