"""Arrays and text to and from `dlop-check`. src/check/base/channel.h has the format."""

import io
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}  # DLPack's codes
_CODES = {kind: code for code, kind in _KINDS.items()}


class Channel:
    """Each method that receives raises `EOFError` once the program has ended."""

    def __init__(self, file: io.BufferedRWPair) -> None:
        self._file = file

    def _read(self, count: int) -> bytes:
        data = self._file.read(count)
        if len(data) < count:
            raise EOFError
        return data

    def _numbers(self, count: int) -> tuple[int, ...]:
        return struct.unpack(f"{count}q", self._read(8 * count))

    def _write(self, *numbers: int, data: bytes = b"") -> None:
        self._file.write(struct.pack(f"{len(numbers)}q", *numbers) + data)

    def receive_text(self) -> str:
        return self._read(*self._numbers(1)).decode()

    def _receive_array(self) -> Array | None:
        (rank,) = self._numbers(1)
        if rank < 0:
            return None
        code, bits, *shape, size = self._numbers(rank + 3)
        return np.frombuffer(self._read(size), f"{_KINDS[code]}{bits // 8}").reshape(shape).copy()

    def receive_arrays(self) -> list[Array | None]:
        return [self._receive_array() for _ in range(*self._numbers(1))]

    def send_text(self, text: str) -> None:
        data = text.encode(errors="replace")
        self._write(len(data), data=data)

    def send_arrays(self, arrays: Sequence[Array | None]) -> None:
        self._write(len(arrays))
        for array in arrays:
            if array is None:
                self._write(-1)
                continue
            code, bits = _CODES[array.dtype.kind], 8 * array.itemsize
            self._write(array.ndim, code, bits, *array.shape, array.nbytes, data=array.tobytes())

    def flush(self) -> None:
        self._file.flush()
