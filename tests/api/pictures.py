"""Pictures for requests."""

import base64
import struct
import zlib

COLORS = {"red": b"\xdc\x1e\x1e", "blue": b"\x1e\x3c\xdc"}


def png(width, height, rows):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + pixels, b"IEND"]))


def square(color, width=256, height=256):
    """The tiny models know the color of a square on a plain ground."""
    ground, margin = b"\xf0" * 3, width // 3
    across = ground * margin + COLORS[color] * (width - 2 * margin) + ground * margin
    return png(width, height, [across if y * 3 // height == 1 else ground * width for y in range(height)])


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def picture_part(address):
    return {"type": "image_url", "image_url": {"url": address}}
