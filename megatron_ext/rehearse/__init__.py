"""`rehearse`: a job's memory, arithmetic and traffic, from running it on a fake device.

`job` says what is rehearsed, `stage` runs one pipeline stage, and `report` puts the stages together. `search` ranks
layouts by the `estimates`, and has each confirmed by a rehearsal.
"""
