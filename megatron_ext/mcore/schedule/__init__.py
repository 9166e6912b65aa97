"""One forward-backward pass over a global batch.

schedulers     the entry point: drives Megatron's schedule, and calls the modules below
calculator     how many microbatches the step has
microbatches   the user's data as one iterator for each model chunk
forward        the forward step of Megatron's GPT model
loss_result    reads what a loss function returns, and records its metrics
normalization  makes the gradient that of the mean over all tokens
moe            what a mixture of experts needs besides
"""
