"""What the libraries alone cost: python benchmarks/bare_preprocess.py CORPUS.jsonl TOKENIZER.json OUTPUT_PREFIX

It loads fastokens and the reference, and a process for each core parses, encodes and writes its share of the lines.
It checks nothing, writes no index and no EOS tokens, and cannot resume. preprocess.py runs it as a lower bound.
"""

import ctypes
import gc
import os
import sys
from pathlib import Path

_BATCH_BYTES = 1 << 18
_ONE_THREAD = ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS", "OPENBLAS_NUM_THREADS")


def main(corpus: str, tokenizer_json: str, prefix: str) -> None:
    gc.disable()
    os.environ.update(dict.fromkeys(_ONE_THREAD, "1"), TOKENIZERS_PARALLELISM="false")
    libc = ctypes.CDLL(None)  # as in `tune_process`, whose import would count here
    libc.mallopt(-2, 16 << 20)
    libc.mallopt(-3, 32 << 20)
    libc.mallopt(-1, 64 << 20)
    import fastokens
    import msgspec
    import numpy as np
    import tokenizers

    fields = msgspec.json.decode(Path(tokenizer_json).read_bytes(), type=dict[str, msgspec.Raw])
    model = {"type": "BPE", **msgspec.json.decode(fields["model"], type=dict[str, msgspec.Raw])}  # see `with_bpe_type`
    text = msgspec.json.encode({**fields, "model": model}).decode()
    reference = tokenizers.Tokenizer.from_str(text)
    if hasattr(reference, "compile"):
        reference = reference.compile()
    fast = fastokens.Tokenizer.from_json_str(text)
    fast.encode_batch_flat(["a"])

    def encode(start: int, stop: int) -> None:
        with open(corpus, "rb", _BATCH_BYTES) as source, open(f"{prefix}-{start}", "wb") as target:
            if source.seek(start):
                source.readline()
            while source.tell() < stop:
                lines = source.readlines(_BATCH_BYTES)
                ids, _ = fast.encode_batch_flat([msgspec.json.decode(line)["text"] for line in lines])
                target.write(np.frombuffer(ids, np.uint32).astype(np.uint16).data)
            target.flush()
            os.fsync(target.fileno())

    size = os.path.getsize(corpus)
    workers = os.cpu_count() or 1
    for worker in range(workers):
        if os.fork() == 0:
            encode(size * worker // workers, size * (worker + 1) // workers)
            os._exit(0)
    failures = [os.wait()[1] for _ in range(workers)]
    os._exit(any(failures))  # without freeing the vocabularies


if __name__ == "__main__":
    main(*sys.argv[1:])
