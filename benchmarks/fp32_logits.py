"""fp32_logits.py MODEL.gguf ROWS.json OUT.safetensors: a Llama file's logits in plain fp32, for `eval --against`.

The weights are decoded by the gguf package, so what `eval` then finds is the error of Pergola's arithmetic alone.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Array = np.ndarray[Any, Any]
ROWS = (0, 30)  # Of Python's documentation, and of its library.


class Llama:
    def __init__(self, path: str) -> None:
        file = gguf.GGUFReader(path)
        self.settings = {name.removeprefix("llama."): field for name, field in file.fields.items()}
        self.weights = {
            tensor.name.removesuffix(".weight"): gguf.dequantize(tensor.data, tensor.tensor_type)
            for tensor in file.tensors
        }

    def setting(self, name: str) -> Any:
        return self.settings[name].contents()

    def norm(self, name: str, rows: Array) -> Array:
        squares = np.mean(rows * rows, axis=-1, keepdims=True) + self.setting("attention.layer_norm_rms_epsilon")
        return np.asarray(rows / np.sqrt(squares) * self.weights[name])

    def project(self, name: str, rows: Array) -> Array:
        return np.asarray(rows @ self.weights[name].T)

    def rotate(self, heads: Array) -> Array:
        _, length, size = heads.shape
        angles = np.outer(np.arange(length), self.setting("rope.freq_base") ** (-np.arange(0, size, 2) / size))
        pairs = np.ascontiguousarray(heads).view(np.complex64)
        return np.asarray(pairs * np.exp(1j * angles), np.complex64).view(np.float32)

    def attend(self, layer: str, rows: Array) -> Array:
        count = self.setting("attention.head_count")
        length, size = len(rows), rows.shape[1] // count

        def heads(name: str) -> Array:
            own = self.project(layer + name, rows).reshape(length, -1, size).swapaxes(0, 1)
            return np.repeat(own, count // len(own), axis=0)

        scores = self.rotate(heads("attn_q")) @ self.rotate(heads("attn_k")).swapaxes(1, 2) * size**-0.5
        scores += np.triu(np.full((length, length), -np.inf, np.float32), 1)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = shares @ heads("attn_v") / shares.sum(axis=-1, keepdims=True)
        return self.project(layer + "attn_output", mixed.swapaxes(0, 1).reshape(length, -1))

    def logits(self, ids: Array) -> Array:
        rows = self.weights["token_embd"][ids]
        for index in range(self.setting("block_count")):
            layer = f"blk.{index}."
            rows = rows + self.attend(layer, self.norm(layer + "attn_norm", rows))
            normed = self.norm(layer + "ffn_norm", rows)
            half_gate = self.project(layer + "ffn_gate", normed) / 2
            inner = half_gate * (1 + np.tanh(half_gate)) * self.project(layer + "ffn_up", normed)
            rows = rows + self.project(layer + "ffn_down", inner)
        return self.project("output" if "output" in self.weights else "token_embd", self.norm("output_norm", rows))


def main(model: str, rows_file: str, output: str) -> None:
    rows = json.loads(Path(rows_file).read_text())["rows"]
    ids = np.concatenate([rows[index] for index in ROWS]).astype(np.int64)
    logits = Llama(model).logits(ids).astype(np.float32)
    header = {
        "ids": {"dtype": "I64", "shape": ids.shape, "data_offsets": [0, ids.nbytes]},
        "logits": {"dtype": "F32", "shape": logits.shape, "data_offsets": [ids.nbytes, ids.nbytes + logits.nbytes]},
    }
    text = json.dumps(header).encode()
    Path(output).write_bytes(len(text).to_bytes(8, "little") + text + ids.tobytes() + logits.tobytes())


if __name__ == "__main__":
    main(*sys.argv[1:])
