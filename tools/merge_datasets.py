#!/usr/bin/env python3
"""Takes the command line of Megatron's tools/merge_datasets.py."""

import sys

from megatron_ext.cli.megatron_tools import merge_datasets

if __name__ == "__main__":
    sys.exit(merge_datasets())
