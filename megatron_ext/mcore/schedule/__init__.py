"""One step: the microbatch calculator and the forward-backward schedules."""
