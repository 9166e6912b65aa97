"""The files of a `torch_dist` checkpoint. They need torch, but neither Megatron nor a process group.

A checkpoint holds the tensors of the whole model, each stored as rectangular boxes. `table_of_contents` says where each
box is, `data_files` holds them, and `stored` reads any `pieces` out of them.
"""
