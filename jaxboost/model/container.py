"""Nested data as bytes: a preamble, JSON, the arrays that it points to, and a checksum. See docs/model-file.md."""

import collections
import hashlib
import json
import math
import os
import struct
from typing import Any, BinaryIO

import numpy as np

from jaxboost.model.invariants import require

MAGIC, VERSION = b"JAXBOOST", 1
PREAMBLE = struct.Struct("<8sQQQ")  # magic, version, bytes of JSON, bytes of arrays
DIGEST_SIZE = 32
MAX_BYTES = 2**36
DTYPES = {dtype.name: dtype.newbyteorder("<") for dtype in map(np.dtype, "?bhiqBHIQefdFD")}


def pack(data: Any) -> list[Any]:
    """The chunks of a file. A TypeError if ``data`` holds anything but plain values, containers and arrays."""
    arrays: list[Any] = []
    text = json.dumps(_Encoder(arrays).encode(data), separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    n_bytes = sum(map(len, arrays))
    require(len(text) + n_bytes <= MAX_BYTES, f"a model file holds at most {MAX_BYTES >> 30} GiB")
    chunks, digest = [PREAMBLE.pack(MAGIC, VERSION, len(text), n_bytes), text, *arrays], hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return [*chunks, digest.digest()]


def is_data(value: Any) -> bool:
    """Whether `pack` takes ``value``."""
    try:
        _Encoder([]).encode(value)
    except TypeError:
        return False
    return True


def unpack(file: BinaryIO) -> Any:
    """The inverse of `pack`. Sizes are checked before anything large is read."""
    preamble = file.read(PREAMBLE.size)
    require(preamble.startswith(MAGIC), "it is not a jaxboost model file. Write one with Model.save")
    require(len(preamble) == PREAMBLE.size, "it is truncated")
    _, version, n_text, n_bytes = PREAMBLE.unpack(preamble)
    require(version == VERSION, f"it has format version {version}, but this jaxboost reads {VERSION}. Upgrade jaxboost")
    require(n_text + n_bytes <= MAX_BYTES, f"it is damaged, or larger than the limit of {MAX_BYTES >> 30} GiB")
    size, expected = os.fstat(file.fileno()).st_size, PREAMBLE.size + n_text + n_bytes + DIGEST_SIZE
    require(size == expected, f"it is truncated or damaged: it has {size:,} bytes, but should have {expected:,}")
    text, arrays = file.read(n_text), np.empty(n_bytes, np.uint8)
    file.readinto(arrays)  # type: ignore[attr-defined]
    digest = hashlib.sha256(preamble + text)
    digest.update(arrays.data)
    require(file.read() == digest.digest(), "it was damaged or edited: its checksum does not match")
    return json.loads(text, object_hook=lambda fields: _decode(fields, arrays))


def record(fields: dict[str, Any]) -> tuple:
    """A named tuple of ``fields``. A ValueError if a name cannot be an attribute."""
    return collections.namedtuple("Record", list(fields))(*fields.values())  # type: ignore[misc]


class _Encoder:
    def __init__(self, chunks: list[Any]) -> None:
        self.chunks, self.n_bytes = chunks, 0

    def encode(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, np.ndarray | np.generic) and value.dtype.name in DTYPES:
            return {"$array" if isinstance(value, np.ndarray) else "$scalar": self.place(value)}
        if isinstance(value, float):
            return value if math.isfinite(value) else {"$float": struct.pack(">d", value).hex()}
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return {"$record": self.encode(value._asdict())}
        if isinstance(value, tuple):
            return {"$tuple": self.encode(list(value))}
        if isinstance(value, dict) and all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: self.encode(item) for key, item in value.items()}
        if isinstance(value, dict):
            return {"$dict": self.encode([list(pair) for pair in value.items()])}
        raise TypeError(f"A model file holds data only, and cannot hold {value!r:.60}. Pickle the model to keep it.")

    def place(self, array: Any) -> list[Any]:
        start = self.n_bytes
        self.chunks += [np.ravel(array).astype(DTYPES[array.dtype.name], copy=False).view(np.uint8).data]
        self.chunks += [bytes(-array.nbytes % 8)]
        self.n_bytes += array.nbytes + -array.nbytes % 8
        return [array.dtype.name, list(array.shape), start]


def _decode(fields: dict[str, Any], arrays: np.ndarray) -> Any:
    match list(fields.items()):
        case [("$array" | "$scalar" as tag, [str(name), list(shape), int(start)])] if name in DTYPES:
            require(all(type(n) is int and n >= 0 for n in [*shape, start]) and start % 8 == 0, "an array is misplaced")
            stop = start + math.prod(shape) * DTYPES[name].itemsize
            require(stop <= len(arrays), "an array ends outside the file")
            array = arrays[start:stop].view(DTYPES[name]).reshape(shape).astype(name)
            require(name != "bool" or arrays[start:stop] <= 1, "a boolean must be 0 or 1")
            return array if tag == "$array" else array[()]
        case [("$float", str(bits))] if len(bits) == 16:
            return struct.unpack(">d", bytes.fromhex(bits).ljust(8))[0]
        case [("$record", dict(items))]:
            return record(items)
        case [("$tuple", list(items))]:
            return tuple(items)
        case [("$dict", list(pairs))]:
            return dict(pairs)
    require(not any(key.startswith("$") for key in fields), "it has a malformed tag")
    return fields
