"""A device that fails ends the server with status 3, though freeing it would never return."""

import os
import signal
from contextlib import closing, contextmanager

import pytest
from harness import FAULTY_PROGRAM, GREETING, PATIENCE, TINY, Server, run, user, wait_until

HELLO = {"messages": [user("Hello")]}
ENDLESS = {"prompt": "def", "ignore_eos": True, "temperature": 1, "stream": True}


@contextmanager
def failing_server(faults, *arguments):
    environment = {"PERGOLA_FAULTS": str(faults)}
    with Server(TINY, *arguments, context=65536, environment=environment, program=FAULTY_PROGRAM) as server:
        server.exit_status = 3
        assert server.answer("Hello") == GREETING
        yield server
        server.process.wait(PATIENCE)
        assert "a device failed" in server.log


@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu"])
def test_a_fault_in_a_step_is_told_to_the_client(tmp_path, devices):
    with failing_server(tmp_path, "--devices", devices) as server:
        stream = server.send("POST", "/v1/completions", ENDLESS).getresponse()
        (tmp_path / "failed-step").touch()
        assert b"missed its deadline" in stream.read().split(b"data: ")[-1]


def test_a_fault_with_an_unload_waiting(tmp_path):
    with failing_server(tmp_path) as server:
        stream = server.send("POST", "/v1/completions", ENDLESS).getresponse()
        with closing(stream), closing(server.send("POST", "/models/unload", {})) as unload:
            assert sum(1 for _ in zip(range(100), stream, strict=False)) == 100
            (tmp_path / "failed-step").touch()
            stream.read()
            assert unload.getresponse().status == 500


def test_a_fault_during_the_drain(tmp_path):
    with failing_server(tmp_path, "--drain", PATIENCE) as server:
        stream = server.send("POST", "/v1/completions", ENDLESS).getresponse()
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "shutting down" in server.log)
        (tmp_path / "failed-step").touch()
        assert b"missed its deadline" in stream.read()


def test_a_fault_in_a_later_load(tmp_path):
    with failing_server(tmp_path) as server:
        server.call("/models/unload")
        (tmp_path / "failed-start").touch()
        assert server.post("/v1/chat/completions", HELLO).status == 500


def test_a_fault_in_the_first_load(tmp_path):
    (tmp_path / "failed-start").touch()
    result = run("serve", TINY, "--port", 0, program=FAULTY_PROGRAM, env=os.environ | {"PERGOLA_FAULTS": str(tmp_path)})
    assert result.returncode == 3 and "did not start" in result.stderr
