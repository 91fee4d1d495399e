"""Reads the arrays of an uncompressed `.npz` file without trusting the sizes that it declares."""

import math
import os
import zipfile
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

_MAX_DESCRIPTION = 1024  # bytes of Python that give an array's dtype and shape


class NpzReader:
    """Gives each array once. Together they take no more memory than the file has bytes.

    `np.load` would allocate whatever a damaged shape asks for, and where that is too little, stop
    short of the member's end, which is where its CRC-32 is checked.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._unread = file.seek(0, os.SEEK_END)
        self._members = zipfile.ZipFile(file)

    def read(self, name: str) -> np.ndarray:
        entry = self._members.getinfo(f"{name}.npy")
        if entry.compress_type != zipfile.ZIP_STORED or entry.compress_size != entry.file_size:
            raise ValueError(f"{name} is compressed")
        self._unread -= entry.file_size
        if self._unread < 0:
            raise ValueError(f"{name} is larger than the file")
        with self._members.open(entry) as member:
            if npy.read_magic(member) != (1, 0):
                raise ValueError(f"{name} has an unknown version")
            shape, _, dtype = npy.read_array_header_1_0(member, _MAX_DESCRIPTION)
            stored = entry.file_size - member.tell()
            if dtype.kind not in "biufc" or math.prod(shape) * dtype.itemsize != stored:
                raise ValueError(f"{name} has {stored} bytes for shape {shape} of {dtype}")
            member.seek(0)
            return npy.read_array(member)
