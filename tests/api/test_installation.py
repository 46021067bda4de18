"""What `install` puts in a prefix works from wherever that is moved to."""

import os
import re
import shutil
import subprocess

import pytest
from harness import GREETING, PROGRAM, ROOT, Server, run

CMAKE = ROOT / ".env/build/bin/cmake"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    if not CMAKE.exists():
        pytest.skip("the build environment is absent")
    folder = tmp_path_factory.mktemp("installation")
    command = [CMAKE, "--install", PROGRAM.parents[1], "--prefix", folder / "first"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    yield (folder / "first").rename(folder / "moved here")
    shutil.rmtree(folder)


def test_it_serves_with_its_own_libraries_and_the_shipped_options(prefix):
    share = prefix / "share/pergola"
    options = ("--config", share / "pergola.toml")
    with Server("-m", share / "models/tiny", *options, program=prefix / "bin/pergola") as server:
        assert server.answer("Hello") == GREETING
        with open(f"/proc/{server.process.pid}/maps") as maps:
            mapped = maps.read()
    assert str(prefix / "lib/pergola") in mapped and "/.env/" not in mapped


@pytest.mark.skipif(shutil.which("systemd-analyze") is None, reason="systemd is not installed")
def test_systemd_accepts_the_unit(prefix, tmp_path):
    unit = (prefix / "lib/systemd/system/pergola.service").read_text()
    (tmp_path / "pergola.service").write_text(unit.replace("ExecStart=pergola", f'ExecStart="{prefix}/bin/pergola"'))
    result = subprocess.run(["systemd-analyze", "verify", tmp_path / "pergola.service"], capture_output=True, text=True)
    assert result.returncode == 0 and "pergola" not in result.stderr, result.stderr


def offers(prefix, line):
    script = 'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _pergola; echo "${COMPREPLY[@]}"'
    command = ["bash", "-c", script, prefix / "share/bash-completion/completions/pergola", "pergola", *line.split(" ")]
    return subprocess.check_output(command, text=True, env={"PATH": os.environ["PATH"]}).split()


def test_bash_completes_commands_options_and_choices(prefix):
    assert offers(prefix, "s") == ["serve", "soak"]
    assert offers(prefix, "serve MODEL --spec ") == ["auto", "off", "mtp", "lookup"]
    assert offers(prefix, "plan -ngl ") == ["all", "auto"]
    assert offers(prefix, "completion f") == ["fish"]
    assert offers(prefix, "serve --config ") == []
    for command in offers(prefix, "")[:-2]:
        listed = set(re.findall(r"^ {1,12}(--[\w-]+)", run(command, "--help").stdout, re.MULTILINE))
        assert listed and listed <= set(offers(prefix, f"{command} --"))
