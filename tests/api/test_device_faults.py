"""A device that fails ends the server with status 3, though freeing it would never return."""

import os
import signal
from contextlib import closing, contextmanager

import pytest
from harness import ENDLESS, FAULTY_PROGRAM, GREETING, PATIENCE, TINY, EndlessServer, run, user, wait_until

HELLO = {"messages": [user("Hello")]}
STREAM = ENDLESS | {"stream": True}


@contextmanager
def failing_server(*arguments):
    with EndlessServer(TINY, *arguments) as server:
        server.exit_status = 3
        assert server.answer("Hello") == GREETING
        with server.slowed():
            yield server
        server.process.wait(PATIENCE)
        assert "a device failed" in server.log


@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu"])
def test_a_fault_in_a_step_is_told_to_the_client(devices):
    with failing_server("--devices", devices) as server:
        stream = server.send("POST", "/v1/completions", STREAM).getresponse()
        (server.faults / "failed-step").touch()
        assert b"missed its deadline" in stream.read().split(b"data: ")[-1]


def test_a_fault_with_an_unload_waiting():
    with failing_server() as server:
        stream = server.send("POST", "/v1/completions", STREAM).getresponse()
        with closing(stream), closing(server.send("POST", "/models/unload", {})) as unload:
            assert sum(1 for _ in zip(range(10), stream, strict=False)) == 10
            (server.faults / "failed-step").touch()
            stream.read()
            assert unload.getresponse().status == 500


def test_a_fault_during_the_drain():
    with failing_server("--drain", PATIENCE) as server:
        stream = server.send("POST", "/v1/completions", STREAM).getresponse()
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "shutting down" in server.log)
        (server.faults / "failed-step").touch()
        assert b"missed its deadline" in stream.read()


def test_a_fault_in_a_later_load():
    with failing_server() as server:
        server.call("/models/unload")
        (server.faults / "failed-start").touch()
        assert server.post("/v1/chat/completions", HELLO).status == 500


def test_a_fault_in_the_first_load(tmp_path):
    (tmp_path / "failed-start").touch()
    result = run("serve", TINY, "--port", 0, program=FAULTY_PROGRAM, env=os.environ | {"PERGOLA_FAULTS": str(tmp_path)})
    assert result.returncode == 3 and "did not start" in result.stderr
