import os

import pytest
from harness import FIXTURES, TINY, Server, run


@pytest.fixture(scope="session")
def fixtures():
    if not FIXTURES.is_dir():
        pytest.skip(f"{FIXTURES} is absent")
    return FIXTURES


@pytest.fixture(scope="session")
def tiny():
    """The repository's own model."""
    with Server(TINY, "-np", 4, "--keep-alive", 0.05) as server:
        yield server


@pytest.fixture(scope="session")
def dense(fixtures):
    """The same model unquantized, with Qwen's own template."""
    with Server(fixtures / "dense-bf16", "--kv", "f16") as server:
        yield server


@pytest.fixture(scope="session")
def smollm_folder():
    pulled = run("pull", "HuggingFaceTB/SmolLM2-135M-Instruct")
    if pulled.returncode != 0 and os.environ.get("HF_HUB_OFFLINE"):
        pytest.skip("SmolLM2 cannot be pulled offline")
    assert pulled.returncode == 0, pulled.stderr
    return pulled.stdout.strip()
