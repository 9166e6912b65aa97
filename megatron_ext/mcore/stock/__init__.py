"""Running an unchanged Megatron script, with rampup and our datasets."""
