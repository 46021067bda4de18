#!/usr/bin/env python3
"""Holds `pergola bench` to an outside clock: wall_clock.py PROGRAM MODEL [TOKENS] [PROMPT_TOKENS].

The outside figures come from whole, unstreamed requests, and use none of the server's timings.
"""

import json
import re
import statistics
import subprocess
import sys
import time
import urllib.request
from typing import Any

ROUNDS = 3


def seconds_for(url: str, prompt: list[int], tokens: int) -> float:
    fields = {"temperature": 1, "top_k": 20, "top_p": 0.95, "ignore_eos": True, "cache_prompt": False}
    body = json.dumps(fields | {"prompt": prompt, "max_tokens": tokens}).encode()
    request = urllib.request.Request(url + "/v1/completions", body, {"Content-Type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    start = time.perf_counter()
    reply = opener.open(request).read()
    elapsed = time.perf_counter() - start
    assert json.loads(reply)["usage"]["completion_tokens"] == tokens
    return elapsed


def compare(program: str, url: str, tokens: int, prompt_tokens: int) -> None:
    command = [program, "bench", "--url", url, "-p", str(prompt_tokens), "-n", str(tokens), "-r", str(ROUNDS)]
    short = list(range(300, 330))
    long = [300 + index * 7 % 1500 for index in range(prompt_tokens)]
    rows: list[dict[str, Any]] = json.loads(
        subprocess.run([*command, "-o", "json"], check=True, stdout=subprocess.PIPE).stdout
    )
    prefill = [prompt_tokens / seconds_for(url, long, 1) for _ in range(ROUNDS)]
    decode = [tokens / (seconds_for(url, short, tokens + 1) - seconds_for(url, short, 1)) for _ in range(ROUNDS)]
    for row, rates in zip(rows, (prefill, decode), strict=True):
        outside = statistics.median(rates)
        print(
            f"{row['test']}: bench {row['value']:.1f}, outside {outside:.1f} tok/s ({row['value'] / outside - 1:+.1%})"
        )


def main(program: str, model: str, tokens: str = "128", prompt_tokens: str = "4096") -> None:
    with subprocess.Popen(
        [program, "serve", model, "--port", "0", "--spec", "off"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stderr
            log = ""
            for line in server.stderr:
                log += line
                if ready := re.search(r"is ready.* at (http://\S+)", line):
                    return compare(program, ready[1], int(tokens), int(prompt_tokens))
            sys.exit(log)
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
