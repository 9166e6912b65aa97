"""What a job will do, or has done, worked out without running it: the work behind `plan` and `trace`."""
