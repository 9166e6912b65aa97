"""The largest sizes that are accepted. Each is far above real jobs, and refuses a slip before it fills memory."""

RANKS = 2**20
"""In a job, and so also for any parallel size and for the number of nodes."""

PROCESSES = 1024
"""Ranks or workers on one node."""

BATCH_SIZE = 2**24
"""Samples in a step."""

SEQ_LENGTH = 2**30

PACKED_SEQ_LENGTH = 2**24
"""With best-fit packing, which keeps a count for each length of document."""

LAYERS = 2**16
"""In a model, and likewise heads and experts in a layer."""

WIDTH = 2**26
"""Of any tensor of a model, which includes the vocabulary."""
