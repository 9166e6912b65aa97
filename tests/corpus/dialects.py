"""The other libraries' files, written from the layouts in docs/formats.md."""

import struct

import numpy as np


def write_dialect(prefix, documents, dialect, dtype="<i4", code=4, modes=False):
    """`documents` are lists of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    count, width, fairseq = len(sequences), np.dtype(dtype).itemsize, dialect.startswith("fairseq")
    lengths = np.array([len(sequence) for sequence in sequences], "<i8")
    offsets = np.cumsum([0, *lengths])
    boundaries = b"" if fairseq else np.cumsum([0, *map(len, documents)]).tobytes()
    entries = b"" if fairseq else struct.pack("<Q", len(documents) + 1)
    tokens = np.array([token for sequence in sequences for token in sequence]) + (dialect == "fairseq-legacy")
    if dialect.endswith("legacy"):
        index = b"TNTIDX\0\0" + struct.pack("<5Q", 1, code, width, count, count) + entries
        index += np.arange(count + 1).tobytes() + offsets.tobytes() + lengths.tobytes() + boundaries
    else:
        index = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, count) + entries
        index += lengths.astype("<i4").tobytes() + (offsets[:-1] * width).tobytes() + boundaries + bytes(count * modes)
    with open(f"{prefix}.idx", "wb") as idx, open(f"{prefix}.bin", "wb") as data:
        idx.write(index)
        data.write(tokens.astype(dtype).tobytes())
    return prefix
