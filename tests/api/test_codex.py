"""A real agent, where one is installed."""

import json
import os
import shutil
import subprocess

import pytest
from harness import TINY, Server

CONFIG = """
model = "tiny"
model_provider = "pergola"
check_for_update_on_startup = false
analytics.enabled = false

[model_providers.pergola]
name = "Pergola"
base_url = "{url}/v1"
wire_api = "responses"
"""


@pytest.mark.skipif(shutil.which("codex") is None, reason="the Codex CLI is not installed")
def test_codex_holds_a_conversation_and_hits_the_cache(tmp_path):
    def turn(*arguments):
        command = ["codex", "exec", "--json", "--skip-git-repo-check", "--sandbox", "read-only", *arguments]
        environment = {"PATH": os.environ["PATH"], "HOME": tmp_path, "CODEX_HOME": tmp_path}
        result = subprocess.run(command, cwd=tmp_path, env=environment, input=b"", capture_output=True, timeout=300)
        events = [json.loads(line) for line in result.stdout.splitlines()]
        assert events[-1]["type"] == "turn.completed", (events, result.stderr)
        assert any(event.get("item", {}).get("type") == "agent_message" for event in events)
        return events[-1]["usage"]

    with Server(TINY, "--temp", 0, "--reasoning-budget", 8, "-n", 64, context=32768) as server:
        (tmp_path / "config.toml").write_text(CONFIG.format(url=server.url))
        first = turn("Hello")
        second = turn("resume", "--last", "Hello")
    assert first["cached_input_tokens"] == 0
    assert second["cached_input_tokens"] >= first["input_tokens"] - 16
