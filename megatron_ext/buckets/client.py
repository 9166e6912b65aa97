"""The requests themselves. obstore retries those that may be retried, and follows the pages of a listing."""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from megatron_ext.buckets.urls import address_of
from megatron_ext.errors import ConfigError, CorpusError

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta
    from obstore.store import ObjectStore

PATIENCE_VARIABLE = "MEGATRON_EXT_BUCKET_SECONDS"

_PATIENCE_SECONDS = 180  # a signature is not renewed for a retry, and lasts five minutes
_REQUESTS_AT_ONCE = 64
_OWN_AWS_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE")

_opening = threading.Lock()


class StoredObject(NamedTuple):
    """One version of an object."""

    url: str
    size: int
    etag: str | None


class ByteRange(NamedTuple):
    """Bytes `start` to `stop` of an object."""

    stored: StoredObject
    start: int
    stop: int


def find(urls: Sequence[str]) -> list[StoredObject | None]:
    """None for an object that does not exist."""
    return list(_threads().map(_find_one, urls))


def list_below(url: str) -> list[StoredObject]:
    """All objects whose names begin with that of a folder and a slash."""
    folder = address_of(url)
    with _naming(url):
        pages = _store_of(url).list(folder.key.rstrip("/") or None)
        return [_stored(str(folder._replace(key=entry["path"])), entry) for page in pages for entry in page]


def read(ranges: Sequence[ByteRange]) -> list[bytes]:
    """Many at once. An object that is no longer the same version is refused."""
    return list(_threads().map(_read_one, ranges))


def _find_one(url: str) -> StoredObject | None:
    with _naming(url):
        try:
            return _stored(url, _store_of(url).head(address_of(url).key))
        except FileNotFoundError:
            return None


def _stored(url: str, entry: "ObjectMeta") -> StoredObject:
    etag = entry["e_tag"]
    if etag and not etag.endswith('"'):  # Azure quotes it in a header, and not in a listing
        etag = f'"{etag}"'
    return StoredObject(url, entry["size"], etag)


def _read_one(wanted: ByteRange) -> bytes:
    stored, start, stop = wanted
    if start == stop:
        return b""
    options: GetOptions = {"range": (start, stop), "if_match": stored.etag}
    with _naming(stored.url):
        response = _store_of(stored.url).get(address_of(stored.url).key, options=options)
        if _stored(stored.url, response.meta) != stored:  # not every server honours the condition
            raise changed(stored.url)
        data = bytes(response.bytes())
    if len(data) != stop - start:
        raise _temporary(f"{stored.url} cannot be read: the server sent {len(data)} bytes of {stop - start}.")
    return data


def changed(url: str) -> CorpusError:
    return CorpusError(f"{url} changed after it was opened. Restore the object, or open it again.")


def _temporary(message: str) -> CorpusError:
    error = CorpusError(message)
    error.temporary = True
    return error


@contextmanager
def _naming(url: str) -> Iterator[None]:
    """Turn obstore's errors into ours. Their first line says enough."""
    try:
        from obstore import exceptions
    except ImportError:
        raise ConfigError(f"{url} needs the obstore package: pip install 'megatron_ext[buckets]'") from None
    try:
        yield
    except exceptions.PreconditionError:
        raise changed(url) from None
    except FileNotFoundError:
        raise CorpusError(f"{url} does not exist, or no longer does.") from None
    except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError):
        raise CorpusError(
            f"{url} cannot be read: access is denied. The credentials must allow reading and listing."
        ) from None
    except (exceptions.BaseError, OSError) as error:
        raise _temporary(f"{url} cannot be read: {str(error).splitlines()[0]:.500}") from None
    except ValueError as error:
        if isinstance(error, ConfigError | CorpusError):
            raise
        raise ConfigError(f"{url} cannot be read: {str(error).splitlines()[0]:.500}") from None


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_REQUESTS_AT_ONCE, "bucket")


def _store_of(url: str) -> "ObjectStore":
    scheme, bucket, _ = address_of(url)
    with _opening:
        return _open_store(scheme, bucket)


@cache
def _open_store(scheme: str, bucket: str) -> "ObjectStore":
    """obstore finds credentials in the environment, in Google's default file, and on a cloud's own machines."""
    from obstore import store

    options: dict[str, Any] = {
        "client_options": {"allow_http": True},  # it takes an endpoint that the user has written so
        "retry_config": {
            "max_retries": 1000,
            "retry_timeout": timedelta(seconds=float(os.environ.get(PATIENCE_VARIABLE, _PATIENCE_SECONDS))),
            "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=5), "base": 2},
        },
    }
    if scheme == "gs":
        return store.GCSStore(bucket, **options)
    if scheme == "az":
        return store.AzureStore(bucket, **options)
    return store.S3Store(bucket, **options, **_from_aws_profile())


def _from_aws_profile() -> dict[str, Any]:
    """obstore does not read the files of the AWS command line, and boto3 does."""
    files = (
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
    )
    if any(map(os.environ.get, _OWN_AWS_CREDENTIALS)) or not any(os.path.exists(os.path.expanduser(f)) for f in files):
        return {}
    import boto3
    from botocore.exceptions import BotoCoreError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = boto3.Session()
        options: dict[str, Any] = {"credential_provider": Boto3CredentialProvider(session, ttl=timedelta(minutes=10))}
        endpoint = session.client("s3").meta.endpoint_url
    except (BotoCoreError, ValueError) as error:
        raise ConfigError(f"the AWS profile gives no credentials: {error}") from None
    if not endpoint.endswith(".amazonaws.com"):
        options["endpoint"] = endpoint
    return options
