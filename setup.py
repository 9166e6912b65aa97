"""pyproject.toml describes the package. This file only spares NVIDIA's containers a second triton.

They may have theirs as the distribution pytorch-triton, whose files pip would overwrite.
"""

import os
from typing import Any

from setuptools import Distribution, setup


class KeepingNvidiasTriton(Distribution):
    def parse_config_files(self, *args: Any, **kwargs: Any) -> None:
        super().parse_config_files(*args, **kwargs)
        if "NVIDIA_PYTORCH_VERSION" in os.environ:
            self.install_requires[:] = [each for each in self.install_requires if not each.startswith("triton")]


setup(distclass=KeepingNvidiasTriton)
