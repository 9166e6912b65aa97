"""From input files to records, and from a record to its texts. `formats` has the table of input formats."""
