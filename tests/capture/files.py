"""Small capture files, written without qsabench."""

import io
import json
import struct
import zipfile

import numpy as np

TOKENS, HEADS, KV_HEADS, WIDTH = 13, 4, 2, 8


def tensors():
    """Values that every float format holds exactly."""
    rng = np.random.default_rng(0)
    shapes = {
        "q": (TOKENS, HEADS, WIDTH),
        "k": (TOKENS, KV_HEADS, WIDTH),
        "v": (TOKENS, KV_HEADS, WIDTH),
        "q_norm": (WIDTH,),
        "k_norm": (WIDTH,),
        "rope_cos": (TOKENS, WIDTH // 2),
        "rope_sin": (TOKENS, WIDTH // 2),
        "qkv": (TOKENS, 24),
        "qkv.weight": ((HEADS + 2 * KV_HEADS) * WIDTH, 24),
    }
    return {name: (rng.integers(-64, 64, shape) / 32).astype(np.float32) for name, shape in shapes.items()}


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, begin, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def npy_bytes(shape, data=b"", descr="<f4", fortran=False):
    text = repr({"descr": descr, "fortran_order": fortran, "shape": shape}).encode() + b"\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text + data


def zip_bytes(members, method=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return stream.getvalue()
