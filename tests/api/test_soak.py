"""`pergola soak` passes the real program, and fails one with a faulty device."""

import os
import re

import pytest
from harness import FAULTY_PROGRAM, TINY, run


def count(result, pattern):
    return int(re.search(pattern, result.stdout)[1])


def test_a_short_soak_with_a_split_and_two_models(tmp_path):
    (tmp_path / "twin").mkdir()
    for file in TINY.iterdir():
        (tmp_path / "twin" / file.name).symlink_to(file)
    switching = ("--switch-every", 60, "--models-dir", tmp_path)
    result = run("soak", TINY, "--requests", 100, *switching, "--devices", "cpu,cpu", "--tolerance", 0.1)
    assert result.returncode == 0, result.stderr
    assert count(result, r"Passed: 0 faults in (\d+) requests") >= 100
    for done in ("cancelled", "dropped", "model switches", "checked", r"of \d+ prompt tokens", r"of \d+ tokens acc"):
        assert count(result, rf"(\d+) {done}") > 0


@pytest.mark.parametrize(
    ("fault", "arguments", "status", "words"),
    [
        ("lost-copies", ["--requests", 24, "--agents", 2], 1, "a wrong answer"),
        ("silence", ["--duration", 600, "--patience", 0.2], 1, "a hang"),
        ("failed-step", ["--duration", 600], 3, "a device failed"),
    ],
)
def test_it_finds_a_faulty_device(tmp_path, fault, arguments, status, words):
    (tmp_path / fault).touch()
    result = run("soak", TINY, *arguments, program=FAULTY_PROGRAM, env=os.environ | {"PERGOLA_FAULTS": str(tmp_path)})
    assert result.returncode == status and words in result.stderr
