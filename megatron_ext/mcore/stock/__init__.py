"""Running an unchanged Megatron script, with rampup and our datasets.

`adapt` is the way in. `startup` patches what runs before `pretrain`, and `hooks` what runs inside it.
"""
