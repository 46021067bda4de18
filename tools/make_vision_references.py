"""Writes tests/picture/data: pictures as Pillow reads them, and a tower's results in transformers.

It needs torch, torchvision, transformers and Pillow, which CI does not have.
"""

import importlib
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

torch = importlib.import_module("torch")
transformers = importlib.import_module("transformers")
Image = importlib.import_module("PIL.Image")
ImageOps = importlib.import_module("PIL.ImageOps")
save_file = importlib.import_module("safetensors.numpy").save_file

DATA = Path(__file__).resolve().parent.parent / "tests/picture/data"


def pattern(width: int, height: int) -> NDArray[np.uint8]:
    """RGBA with ramps and hard edges, unlike any of its mirror images."""
    y, x = np.mgrid[:height, :width]
    planes = [x * 255 // width, y * 255 // height, (x // 5 + y // 3) % 2 * 255, np.minimum(x * 400 // width, 255)]
    return np.stack(planes, axis=-1).astype(np.uint8)


def interlaced_png(pixels: NDArray[np.uint8]) -> bytes:
    """RGBA in 16 bits and seven passes, which Pillow reads but does not write."""

    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    rows = [b"\0" + row.repeat(2).tobytes() for y, x, down, across in passes for row in pixels[y::down, x::across]]
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 6, 0, 0, 1)
    bodies = [b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(rows)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, bodies))


def orientation(code: int) -> Any:
    exif = Image.Exif()
    exif[0x112] = code
    exif.endian = "<>"[code % 2]
    return exif.tobytes()


def write_pictures() -> dict[str, Any]:
    rgba = Image.fromarray(pattern(23, 17))
    rgb = rgba.convert("RGB")
    animation = {"save_all": True, "append_images": [ImageOps.invert(rgb)]}
    cases: dict[str, tuple[Any, dict[str, Any]]] = {
        "rgb.png": (rgb, {}),
        "alpha.png": (rgba, {}),
        "grey.png": (rgb.convert("L"), {}),
        "grey-alpha.png": (rgba.convert("LA"), {}),
        "grey-16.png": (Image.fromarray(np.asarray(rgb.convert("L")).astype(np.uint16) * 257), {}),
        "one-bit.png": (rgb.convert("1"), {}),
        "palette.png": (rgb.quantize(13), {"transparency": 2}),
        "turned.png": (rgb, {"exif": orientation(6)}),
        "rgb.jpg": (rgb, {}),
        "progressive.jpg": (rgb, {"progressive": True}),
        "grey.jpg": (rgb.convert("L"), {}),
        "cmyk.jpg": (rgb.convert("CMYK"), {}),
        "lossy.webp": (rgb, {}),
        "alpha.webp": (rgba, {"lossless": True}),
        "turned.webp": (rgb, {"exif": orientation(8)}),
        "animated.webp": (rgb, animation),
        "interlaced.gif": (rgb.quantize(50), {"transparency": 3, "interlace": True}),
        "animated.gif": (rgb, animation),
    }
    cases |= {f"turned-{code}.jpg": (rgb, {"exif": orientation(code)}) for code in range(2, 9)}
    for name, (image, options) in cases.items():
        image.save(DATA / name, **options)
    (DATA / "interlaced-16.png").write_bytes(interlaced_png(pattern(23, 17)))

    expected = {}
    for name in [*cases, "interlaced-16.png"]:
        # Pillow clips 16-bit grey where it should scale it.
        upright = ImageOps.exif_transpose(Image.open(DATA / name.replace("grey-16", "grey"))).convert("RGBA")
        white = Image.new("RGBA", upright.size, "white")
        expected[name] = np.asarray(Image.alpha_composite(white, upright).convert("RGB"))
    for size in [(64, 32), (7, 5), (23, 40), (9, 17)]:
        expected[f"rgb.png resized to {size}"] = np.asarray(rgb.resize(size, Image.Resampling.BICUBIC))
    return expected


def random_bits(seed: int, index: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """As in src/core/numeric.h."""
    bits = np.uint64(seed) + (index + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def random_weights(name: str, count: int) -> NDArray[np.float32]:
    """As in tests/picture/tower_test.cpp."""
    seed = 0
    for letter in name.encode():
        seed = int(random_bits(seed, np.array([letter], np.uint64))[0])
    exponent = 14 if "norm" in name else 12 if "bias" in name or "pos_" in name else 8 if "fc2" in name else 10
    halves = random_bits(seed, np.arange(count // 4, dtype=np.uint64)).view(np.uint16)
    return (halves & np.uint16(0x83FF) | np.uint16(exponent << 10)).view(np.float16).astype(np.float32)


def run_tower() -> NDArray[np.float16]:
    config = transformers.Qwen3_5VisionConfig(
        depth=2, hidden_size=1152, num_heads=16, intermediate_size=4304, out_hidden_size=256
    )
    tower = transformers.Qwen3_5VisionModel(config).eval()
    for name, weights in tower.named_parameters():
        weights.data = torch.from_numpy(random_weights(name, weights.numel())).view(weights.shape)
    size = {"shortest_edge": 65536, "longest_edge": 16777216}
    processor = transformers.Qwen2VLImageProcessor(size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    inputs = processor(images=Image.open(DATA / "rgb.png"), return_tensors="pt")
    with torch.no_grad():
        embeddings = tower(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    return np.asarray(embeddings, np.float16)


if __name__ == "__main__":
    save_file(write_pictures(), DATA / "pixels.safetensors")
    save_file({"embeddings": run_tower()}, DATA / "tower.safetensors")
