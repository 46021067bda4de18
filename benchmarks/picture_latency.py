#!/usr/bin/env python3
"""What a 1920x1080 PNG adds to the first token beyond its tokens' prefill: picture_latency.py PROGRAM MODEL."""

import base64
import itertools
import json
import random
import statistics
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

from serving import post, serve, timed

WIDTH, HEIGHT = 1920, 1080
ROUNDS = 3


def screenshot(seed: int) -> str:
    """A data address of dark specks in lines on white, which compress as text does."""
    dice = random.Random(seed)
    glyphs = [bytes(dice.choices((20, 140, 255), k=24)) for _ in range(200)]
    rows = (b"".join(dice.choices(glyphs, k=WIDTH // 8)) if y % 20 < 12 else b"\xff" * 3 * WIDTH for y in range(HEIGHT))
    header = WIDTH.to_bytes(4, "big") + HEIGHT.to_bytes(4, "big") + bytes((8, 2, 0, 0, 0))
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND")
    body = b"".join((len(one) - 4).to_bytes(4, "big") + one + zlib.crc32(one).to_bytes(4, "big") for one in chunks)
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + body).decode()


def look(url: str, picture: str) -> tuple[float, dict[str, int]]:
    content = [{"type": "image_url", "image_url": {"url": picture}}]
    return timed(url, "/v1/chat/completions", {"messages": [{"role": "user", "content": content}], "max_tokens": 1})


def longest_pause(url: str, picture: str) -> float:
    """Of another request's stream, while the picture is encoded and read."""
    fields = {"prompt": "Hello", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with post(url, "/v1/completions", json.dumps(fields).encode()) as stream, ThreadPoolExecutor() as pool:
        stream.readline()
        looking = pool.submit(look, url, picture)
        times = [time.perf_counter() for _ in itertools.takewhile(lambda _: not looking.done(), stream)]
        looking.result()
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def main(program: str, model: str) -> None:
    first, last, *pictures = (screenshot(seed) for seed in range(ROUNDS + 2))
    with serve(program, model, "-c", "32K", "--spec", "off") as url:
        tokens = look(url, first)[1]["prompt_tokens"]
        seeing = statistics.median(look(url, picture)[0] for picture in pictures)
        words = {"prompt": [300 + index * 7 % 1500 for index in range(tokens)], "max_tokens": 1}
        reading = statistics.median(timed(url, "/v1/completions", words)[0] for _ in pictures)
        print(f"{tokens} tokens: {1000 * seeing:.0f} ms as a picture, {1000 * reading:.0f} ms as text")
        print(f"another stream's longest pause: {1000 * longest_pause(url, last):.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
