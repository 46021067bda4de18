#!/usr/bin/env python3
"""Holds `pergola bench` to an outside clock: wall_clock.py PROGRAM MODEL [TOKENS] [PROMPT_TOKENS].

The outside figures come from whole, unstreamed requests, and use none of the server's timings.
"""

import json
import statistics
import subprocess
import sys
from typing import Any

from serving import serve, timed

ROUNDS = 3


def seconds_for(url: str, prompt: list[int], tokens: int) -> float:
    seconds, usage = timed(url, "/v1/completions", {"prompt": prompt, "max_tokens": tokens})
    assert usage["completion_tokens"] == tokens
    return seconds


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
    with serve(program, model, "--spec", "off") as url:
        compare(program, url, int(tokens), int(prompt_tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
