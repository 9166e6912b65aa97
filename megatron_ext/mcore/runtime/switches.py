"""Switches that hold for the whole process."""

import logging
import os

import torch
from megatron.core import config

_DETERMINISTIC = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0", "NCCL_ALGO": "Ring"}


def make_deterministic() -> None:
    """Have torch, cuBLAS, NCCL and Transformer Engine give the same bits in every run. The user's variables stand."""
    for name, value in _DETERMINISTIC.items():
        os.environ.setdefault(name, value)
    torch.use_deterministic_algorithms(True)


def enable_experimental() -> None:
    config.set_experimental_flag(True)


def show_megatrons_messages(level: int) -> None:
    logger = logging.getLogger("megatron")
    logger.setLevel(level)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
