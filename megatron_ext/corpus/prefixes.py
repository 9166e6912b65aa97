"""The prefixes that users give for the files that we write."""

import os

from megatron_ext.errors import ConfigError
from megatron_ext.files import StrPath, local_path


def absolute_prefix(given: StrPath) -> str:
    """`~` is the home folder, and a URL is refused. No file has the prefix's own name, so its folder decides."""
    text = os.fspath(given)
    name = os.path.basename(text)
    if name == text:
        return os.path.abspath(local_path(text, "the output prefix"))
    return os.path.abspath(local_path(text.removesuffix(name), "the output folder") / name)


def output_prefix(given: StrPath) -> str:
    """As `absolute_prefix`, for a job. It refuses a folder, as the files would lie beside that and not in it."""
    text = os.fspath(given)
    prefix = absolute_prefix(text)
    if os.path.basename(text).strip() in ("", ".", "..") or text == "~":
        raise ConfigError(f"the output prefix {text} needs a name after the folder.")
    return prefix
