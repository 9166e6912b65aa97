"""The fast parts of a training step, as functions of plain torch. Nothing here knows Megatron, and nothing is built.

Each module has autograd functions whose forward and backward passes are kernels: see `kernel`.
"""
