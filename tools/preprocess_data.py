#!/usr/bin/env python3
"""Takes the command line of Megatron's tools/preprocess_data.py."""

import sys

from megatron_ext.cli.megatron_tools import preprocess_data

if __name__ == "__main__":
    sys.exit(preprocess_data())
