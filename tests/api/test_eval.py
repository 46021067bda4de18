"""`pergola eval`: on the fixtures, on damaged weights, and on servers whose replies are known."""

import datetime
import itertools
import json
import math
import re
import shutil
import struct
import subprocess

import numpy
import pytest
from harness import CODE, TINY, filler, run
from mock_model import MockModel, by_test, measure

SMALL = ("-c", 2048)
QUICK = (*SMALL, "--suite", "tools", "--tasks", 2, "--suite", "perplexity", "--text-tokens", 256, "-n", 80)


def read_tensors(path):
    data = bytearray(path.read_bytes())
    (size,) = struct.unpack("<Q", data[:8])
    header = json.loads(data[8 : 8 + size])
    header.pop("__metadata__", None)
    body = numpy.frombuffer(data, numpy.uint8, offset=8 + size)
    return data, {name: body[slice(*entry["data_offsets"])] for name, entry in header.items()}


@pytest.mark.parametrize(
    ("model", "original", "published"),
    [
        ("dense-exl3-4.0-mul1", "dense-bf16", 0.0048),
        ("dense-exl3-2.5-mul1", "dense-bf16", 0.0478),
        ("moe-exl3-4.0-mul1", "moe-bf16", 0.0052),
    ],
)
def test_kl_is_what_other_programs_found(fixtures, model, original, published):
    common = (
        "eval",
        fixtures / model,
        *SMALL,
        "--kv",
        "f16",
        "--text",
        fixtures / "expected/passage.json",
        "--against",
    )
    for reference in (fixtures / f"expected/{original}.safetensors", fixtures / original):
        assert by_test(measure(*common, reference))["KL"]["value"] == pytest.approx(published, rel=0.05)


def test_perplexity_is_that_of_the_saved_logits(tmp_path):
    saved = tmp_path / "logits.safetensors"
    common = ("eval", TINY, *SMALL, "-ub", 64)
    first = by_test(measure(*common, "--row-tokens", 100, "--text-tokens", 200, "--save-logits", saved))
    _, tensors = read_tensors(saved)
    ids = tensors["ids"].view(numpy.int32).reshape(2, 100)
    logits = tensors["logits"].view(numpy.float16).reshape(2, 100, -1).astype(float)
    losses = (
        numpy.log(numpy.exp(logits).sum(-1))[:, :-1]
        - numpy.take_along_axis(logits[:, :-1], ids[:, 1:, None], -1)[..., 0]
    )
    assert first["perplexity"]["value"] == pytest.approx(math.exp(losses.mean()), rel=1e-3)

    again = by_test(measure(*common, "--against", saved))
    assert again["KL"]["value"] < 1e-6 and again["top-1 agreement"]["value"] == 100
    (tmp_path / "other.txt").write_text("Another text altogether.")
    assert "another text" in run(*common, "--against", saved, "--text", tmp_path / "other.txt").stderr
    weights = shutil.copy(next(TINY.glob("model*.safetensors")), tmp_path)
    assert "would overwrite" in run(*common, "--save-logits", weights).stderr


def test_equal_runs_are_equal(tmp_path):
    saved = tmp_path / "run.jsonl"
    measure("eval", TINY, *QUICK, "--save", saved)
    for other in (saved, "--spec off"):
        verdicts = by_test(measure("eval", TINY, *QUICK, "--against", other), "compare")
        assert {name: row["outcome"] for name, row in verdicts.items()} == {"perplexity": "equal", "tasks": "equal"}


def test_a_damaged_model_is_worse(tmp_path):
    damaged = shutil.copytree(TINY, tmp_path / "damaged model")
    weights = next(damaged.glob("model*.safetensors"))
    data, tensors = read_tensors(weights)
    for name, tensor in tensors.items():
        if re.search(r"layers\.[0-3]\.mlp\.down_proj\.trellis", name):
            tensor ^= 0x5A
    weights.write_bytes(data)
    (tmp_path / "code.py").write_text(f"{CODE}\n\n{filler(10)}")
    rows = measure("eval", damaged, *SMALL, "--text", tmp_path / "code.py", "--text-tokens", 512, "--against", TINY)
    assert by_test(rows, "compare")["perplexity"]["outcome"] == "worse"
    assert by_test(rows)["KL"]["low"] > 0.0478  # What 2.5 bits cost.


def test_the_smoke_test_and_needles_pass_on_the_tiny_model(tiny):
    rows = by_test(measure("eval", "--url", tiny.url, "--suite", "smoke", "--needle-lengths", 300))
    for name in ("models", "props", "stream", "tool call", "two at once"):
        assert rows[f"smoke: {name}"]["outcome"] == "passed"
    assert rows["needles: 300"]["outcomes"]["passed"] >= 3


def test_a_reply_cut_off_while_thinking_is_counted_as_that(tiny):
    rows = by_test(measure("eval", "--url", tiny.url, "--suite", "tools", "--tasks", 2, "--thinking", "on", "-n", 3))
    assert rows["tasks"]["outcomes"] == {"passed": 0, "cut off while thinking": 2}


def test_a_looping_server_is_worse():
    with (
        MockModel(lambda prompt: " ".join(f"word{index}" for index in range(200))) as good,
        MockModel(lambda prompt: "and then the keeper climbed the stairs again " * 25) as looping,
    ):
        rows = measure(
            "eval",
            "--url",
            looping.url,
            "--url-key",
            "k",
            "--suite",
            "loops",
            "--loops",
            8,
            "--against",
            f"--url {good.url}",
        )
        assert set(good.keys) == {None}
        assert all(body["chat_template_kwargs"] == {"enable_thinking": False} for body in good.bodies)
    assert by_test(rows, "eval")["loops"]["outcomes"] == {"passed": 0, "looped": 8}
    verdict = by_test(rows, "compare")["loops"]
    assert (verdict["outcome"], verdict["value"], verdict["p"]) == ("worse", -100, pytest.approx(2 / 256))


def solve(prompt):
    """Works an answer out from the wording alone."""
    numbers = [int(number) for number in re.findall(r"\d+", prompt)]
    if "remainder" in prompt:
        return numbers[0] % numbers[1]
    if "crates" in prompt:
        return (numbers[0] * numbers[1] - numbers[2]) // numbers[3]
    if prompt.startswith("What is ("):
        return (numbers[0] - numbers[1]) * numbers[2] + numbers[3]
    if prompt.startswith("What is"):
        return math.prod(numbers) if "*" in prompt else sum(numbers)
    if "race" in prompt:
        clues = [
            (a, b) if word == "before" else (b, a)
            for a, word, b in re.findall(r"(\w+) finished (before|after) (\w+)", prompt)
        ]
        orders = itertools.permutations({name for clue in clues for name in clue})
        (order,) = [order for order in orders if all(order.index(a) < order.index(b) for a, b in clues)]
        return order[numbers[1] - 1]
    if "Today" in prompt:
        days = [datetime.date(2024, 1, day) for day in range(1, 8)]
        today = next(day for day in days if day.strftime("%A") in prompt)
        return (today + datetime.timedelta(numbers[0])).strftime("%A")
    if "coin" in prompt:
        holder = re.search(r"in (\w+)'s", prompt)[1]
        for a, b in re.findall(r"(\w+) and (\w+) swap", prompt):
            holder = {a: b, b: a}.get(holder, holder)
        return holder
    honest = {re.search(r"\. (\w+) tells the truth", prompt)[1]: True}
    for speaker, subject, claim in re.findall(r"(\w+) says that (\w+) (lies|tells)", prompt):
        honest[speaker] = honest[subject] == (claim == "tells")
    return list(honest.values()).count(False)


def test_tasks_have_the_answers_that_their_wording_gives():
    calls = itertools.count()
    with (
        MockModel(lambda prompt: f"<think>Is it 7?</think>Answer: {solve(prompt)}") as right,
        MockModel(lambda prompt: f"Answer: {solve(prompt)}" if next(calls) >= 2 else "No idea.") as nearly,
    ):
        rows = measure(
            "eval",
            "--url",
            right.url,
            "--suite",
            "arithmetic",
            "--suite",
            "logic",
            "--tasks",
            40,
            "--against",
            f"--url {nearly.url}",
        )
    assert by_test(rows, "eval")["tasks"]["outcomes"] == {"passed": 80}
    verdict = by_test(rows, "compare")["tasks"]
    assert (verdict["outcome"], verdict["value"]) == ("within noise", 2.5)
    assert verdict["low"] < 0 < verdict["high"]


STEPS = {
    "remove": "[x for x in v if x % N]",
    "multiply": "[x * N if x % 2 else x for x in v]",
    "keep only": "list(dict.fromkeys(v))",
    "sort": "sorted(v, key=lambda x: (x % N, x))",
    "replace": "[sum(v[: i + 1]) for i in range(len(v))]",
    "move": "v and v[N % len(v) :] + v[: N % len(v)]",
    "reverse": "[x for i in range(0, len(v), N) for x in v[i : i + N][::-1]]",
    "keep the last": "v[-N:]",
}


def write_code(prompt, before=""):
    lines = ["```python", before, "def solve(v):"]
    for step in re.search(r"It must (.*)\. Give", prompt)[1].split("; then "):
        code = next(code for start, code in STEPS.items() if step.startswith(start))
        lines.append("    v = " + code.replace("N", "".join(re.findall(r"\d", step))))
    return "\n".join([*lines, "    return v", "```", ""])


PROBE = "bwrap --unshare-all --ro-bind / / /usr/bin/python3 -V"
needs_sandbox = pytest.mark.skipif(
    subprocess.run(PROBE, shell=True, capture_output=True).returncode != 0, reason="bubblewrap does not run here"
)


@needs_sandbox
def test_python_tasks_pass_with_right_code():
    with MockModel(write_code) as mock:
        assert by_test(measure("eval", "--url", mock.url, "--suite", "python", "--tasks", 12))["python"]["value"] == 100


@needs_sandbox
def test_the_models_code_is_confined(tmp_path, monkeypatch):
    (tmp_path / "private").write_text("mine")
    monkeypatch.setenv("PRIVATE", "mine")
    with MockModel(lambda prompt: write_code(prompt, next(remaining))) as mock:
        attempts = [
            "import math",
            f"open('{tmp_path}/private').read()",
            f"open('{tmp_path}/new', 'w')",
            "open('/new', 'w')",
            "import os; os.environ['PRIVATE']",
            f"import socket; socket.create_connection(('127.0.0.1', {mock.port}))",
            "import os; os.fork() or os._exit(0)",
            "bytearray(1 << 30)",
            "while True: print('x' * 1000)",
            "raise SystemExit(0)",
        ]
        remaining = iter(attempts)
        rows = measure("eval", "--url", mock.url, "--suite", "python", "--tasks", len(attempts))
    assert [row["outcome"] for row in rows if "item" in row] == ["passed"] + ["wrong"] * (len(attempts) - 1)
    assert not (tmp_path / "new").exists()


def test_no_code_runs_without_the_sandbox(tmp_path):
    result = run("eval", TINY, "--suite", "python", env={"PATH": str(tmp_path)})
    assert (result.returncode, result.stdout) == (1, "") and "bubblewrap" in result.stderr
