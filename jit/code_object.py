"""Reading what an AMD code object says about its kernel."""

import io
from typing import Any

import msgpack
from elftools.elf.elffile import ELFFile

_METADATA_NOTE = 32  # NT_AMDGPU_METADATA


def amdgpu_metadata(code: bytes) -> dict[str, Any]:
    """The code object's metadata note: `amdhsa.target`, and `amdhsa.kernels` with each one's resources."""
    elf: Any = ELFFile(io.BytesIO(code))
    for section in elf.iter_sections("SHT_NOTE"):
        for note in section.iter_notes():
            if note["n_name"] == "AMDGPU" and note["n_type"] == _METADATA_NOTE:
                return dict(msgpack.unpackb(note["n_descdata"]))
    raise ValueError("the code object has no AMDGPU metadata")
