import os
import pty
import re
import subprocess

import pytest
from harness import GREETING, PROGRAM, ROOT, TINY, Server, run

GREEDY = ["--temp", 0, "-c", 512]


def test_run_keeps_thinking_off_standard_output():
    result = run("run", TINY, "-p", "Hello", *GREEDY)
    assert (result.returncode, result.stdout, result.stderr.strip()) == (0, GREETING + "\n", "I will say hello.")


def test_run_obeys_the_limit():
    result = run("run", TINY, "-p", "Count to 40.", "--reasoning", "off", "-n", 4, *GREEDY)
    assert result.stdout == "1, 2\n" and "cut off" in result.stderr


def test_prompts_as_editors_save_them(tmp_path):
    saved = b"\xef\xbb\xbfRepeat: def total(values):\r\n    result = 0\r\n"
    (tmp_path / "prompt.txt").write_bytes(saved)
    for source in ([], ["-f", tmp_path / "prompt.txt"]):
        assert run("run", TINY, *source, *GREEDY, stdin=saved).stdout == "def total(values):\n    result = 0\n"
    assert "not UTF-8" in run("run", TINY, stdin="Hello".encode("utf-16")).stderr


def test_a_prompt_and_piped_text():
    assert run("run", TINY, "-p", "Hello", "-f", "-", "-n", 0, *GREEDY, stdin=b"x " * 600).stderr.count("exceeds") == 1
    assert "-f -" in run("run", TINY, "-p", "Hello", *GREEDY, stdin=b"Text").stderr


def test_a_chat_in_a_terminal():
    ours, theirs = pty.openpty()
    arguments = [PROGRAM, "run", TINY, *map(str, GREEDY)]
    with subprocess.Popen(arguments, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)

        def until_prompt():
            seen = b""
            while not seen.endswith(b"> "):
                seen += os.read(ours, 4096)
            return seen.decode()

        until_prompt()
        for line, reply in ((b"Hi\n", GREETING), (b"Count to 5.\n", "1, 2, 3, 4, 5")):
            os.write(ours, line)
            assert reply in until_prompt()
        os.write(ours, b"/exit\n")
        assert process.wait(60) == 0
    os.close(ours)


def plan(*arguments):
    result = run("plan", "synthetic:9b:exl3-4.0", "--devices", "rtx3060", "--cache-ram", "1G", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_llama_servers_spellings_mean_the_same():
    ours = plan("--kv", "8,4", "--ctx-size=32768", "--spec", "mtp")
    theirs = "-ctk q8_0 -ctv Q4_0 -c 32K -ngl 99 -fa on --jinja -kvu -b 2048 --spec-type draft-mtp -fa --no-mmap"
    assert plan(*theirs.split()) == ours != plan()


def test_experts_on_the_cpu():
    def moe_plan(*flags):
        return run("plan", "synthetic:tiny-moe:q4_k_m", "-dev", "rtx5090", "-c", 4096, *flags).stdout

    assert "experts 0-" not in moe_plan()
    assert "experts 0-1" in moe_plan("-ncmoe", 2)
    assert "experts 0-3" in moe_plan("-cmoe")


def test_a_llama_server_command_line_serves():
    flags = (
        "-ngl all -fa auto -np 2 -ub 256 --jinja --metrics --cache-ram 512 --top-k 40 --min-p 0.05 --seed -1 -a qwen"
    )
    with Server("-m", TINY, *flags.split()) as server:
        properties = server.get("/props").json
    assert (properties["total_slots"], properties["model_alias"], properties["plan"]["prefill_rows"]) == (
        2,
        "qwen",
        256,
    )
    assert {"top_k": 40, "min_p": 0.05}.items() <= properties["default_generation_settings"]["params"].items()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-c lots", "--ctx-size: expected a whole number"),
        ("-c 32.768", "--ctx-size"),
        ("--temp 0,7", "--temp: expected a number"),
        ("--kv 9", "--kv"),
        ("-fa maybe", "--flash-attn"),
        ("-ts 4;3", "--tensor-split"),
        ("--port 70000", "--port"),
        ("-ctx 4096", "no option -ctx"),
        ("-c --jinja", "-c needs a value"),
        ("--chat-template-kwargs {", "--chat-template-kwargs"),
        ("--chat-template-file absent.jinja", "absent.jinja"),
        ("--models-dir absent", "absent"),
        ("extra", "extra"),
    ],
)
def test_a_bad_option_is_named(arguments, words):
    result = run("serve", TINY, *arguments.split())
    assert result.returncode == 1 and words in result.stderr


def test_a_bad_model_or_a_taken_port_is_named(tiny, tmp_path):
    (tmp_path / "notes.gguf").write_text("These are not the weights that you are looking for.")
    for model in (tmp_path / "absent", tmp_path / "notes.gguf"):
        result = run("serve", model, "--port", 0)
        assert result.returncode == 1 and model.name in result.stderr
    assert f"port {tiny.port}" in run("serve", TINY, "--port", tiny.port).stderr


def test_a_config_file(tmp_path):
    file = tmp_path / "pergola.toml"
    lines = ["version = 1", "Ctx_Size = 4_096  # tokens", "port\u00a0=\u00a09", "jinja = true", "[Plan]", "kv = [6, 4]"]
    file.write_bytes(b"\xef\xbb\xbf" + "\r\n".join([*lines, "[serve]", 'kv = "f16"']).encode())
    assert plan("--config", file) == plan("-c", 4096, "--kv", "6,4")
    assert plan("-c", 2048, "--config", file) == plan("-c", 2048, "--kv", "6,4")


def test_a_config_files_values_arrive_as_written(tmp_path):
    (tmp_path / "keys.txt").write_text("filed")
    (tmp_path / "pergola.toml").write_text(r'''
        serve.alias = my model#2  # A comment.
        api-key-file = "~/keys.txt"
        reasoning-budget-message = """
[\u00e9, \
          \"b\"]"""  # Another.
        api-key = [
          "first",  # The first.
          'c\d # e',
        ]''')
    with Server(
        TINY, "--config", tmp_path / "pergola.toml", key="filed", environment={"HOME": str(tmp_path)}
    ) as server:
        assert server.get("/props").json["model_alias"] == "my model#2"
        assert '[é, "b"]' in server.chat("Hello", reasoning_budget=1).choices[0].message.reasoning_content
        assert server.get("/props", {"Authorization": r"Bearer c\d # e"}).status == 200


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ctx-sise = 1", "ctx-sise"),
        ('kv = "9"', "kv"),
        ("[sreve]\nport = 1", "sreve"),
        ("version = 2", "version 1"),
        ("\napi-key", "line 2: lines are `name = value`"),
        ("api-key =", "missing"),
        ("api-key = “secret”", "word processor"),
        ('api-key = "secret\nport = 1', 'line 1: the closing "'),
        ('api-key = "a" "b"', "more after the value"),
        ('api-key = ["a"\nport = 1', "array of line 1"),
        ('api-key = ["a", "b"]\nAPI_KEY = ["c", "d"]', "line 2: API_KEY: this is set twice"),
        ('model = "C:\\models"', "backslash"),
        ('config = "other.toml"', "--config"),
    ],
)
def test_a_bad_config_file(tmp_path, text, words):
    (tmp_path / "pergola.toml").write_text(text)
    result = run("plan", TINY, "--config", tmp_path / "pergola.toml")
    assert result.returncode == 1 and "pergola.toml" in result.stderr and words in result.stderr


@pytest.mark.parametrize("command", ["serve", "run", "plan", "pull", "soak"])
def test_the_manual_has_every_option(command):
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("options.md", "service.md"))
    names = set(re.findall(r"^ {1,12}(--[\w-]+)", run(command, "--help").stdout, re.MULTILINE)) - {"--help"}
    assert names and {name for name in names if not re.search(rf"`{name}[ `]", manual)} == set()
