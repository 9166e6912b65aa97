"""A fake GPU and a fake process group, on which one process runs one rank of a job of any size.

Tensors live on torch's `meta` device, where they have shapes and no values. `device` sees each operation on them, and
`meter` counts their bytes, and `work` their traffic. `values` knows the few numbers that steer the code, `routing`
those of a mixture of experts, `collectives` stands in for the other ranks, and `kernels` keeps what a GPU's kernels
keep. `rank` puts these together.

All of it changes torch for the rest of the process, so each rehearsal has a process of its own.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megatron_ext.mcore.runtime.fake.rank import FakeRank

current: "FakeRank | None" = None
"""If it is set, `initialize` starts this rank."""
