"""A stored picture as the images of a page."""

import base64
import struct
import zlib
from dataclasses import dataclass

from qsabench.result.quality import Picture

# A small picture is enlarged by a whole factor, up to this size in pixels.
_WIDEST, _TALLEST = 360, 112


@dataclass(frozen=True)
class ShownImage:
    caption: str
    url: str
    width: int


def images_of(picture: Picture) -> list[ShownImage]:
    zoom = max(1, min(_WIDEST // picture.width, _TALLEST // picture.height))
    parts = {
        "control": picture.control,
        "candidate": picture.candidate,
        "difference": picture.difference,
    }
    return [
        ShownImage(caption, _png_url(base64.b64decode(pixels), picture), zoom * picture.width)
        for caption, pixels in parts.items()
    ]


def _png_url(pixels: bytes, picture: Picture) -> str:
    """`pixels` are grey or RGB. Each row of a PNG begins with its filter, which is none."""
    row = len(pixels) // picture.height
    colour_type = 0 if row == picture.width else 2
    chunks = (
        b"IHDR" + struct.pack(">2I5B", picture.width, picture.height, 8, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + pixels[at : at + row] for at in range(0, len(pixels), row))),
        b"IEND",
    )
    body = b"".join(struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + body).decode()
