"""From the flags of `pretrain` to a job: its options, where it starts, its plan and its model. It needs no torch."""
