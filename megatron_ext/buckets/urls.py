"""The URLs of objects. They are taken as they are written: `%20` is three characters of a name, and no space."""

import re
from typing import NamedTuple

from megatron_ext.errors import ConfigError

_URL = re.compile(r"(s3|gs|az)://([^/]*)/?(.*)", re.IGNORECASE | re.DOTALL)
_SIGNED = re.compile(r"\?(.*&)?(x-amz-|x-goog-|awsaccesskeyid=|sig=|signature=)", re.IGNORECASE)


class Address(NamedTuple):
    """The parts of a URL."""

    scheme: str
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}"


def is_url(name: object) -> bool:
    """Whether this names something in a bucket."""
    return isinstance(name, str) and _URL.match(name) is not None


def address_of(url: str) -> Address:
    """A URL with credentials in it is refused, as run folders and receipts would store them."""
    match = _URL.fullmatch(url)
    if match is None or not match[2]:
        raise ConfigError(f"{url!r} is not of the form s3://BUCKET/NAME, gs://BUCKET/NAME or az://CONTAINER/NAME.")
    if ("@" in url and re.search("[@:]", match[2])) or _SIGNED.search(url):
        raise ConfigError(f"a {match[1]}:// URL must hold no user, key or signature. Put those into the environment.")
    return Address(match[1].lower(), match[2], match[3])
