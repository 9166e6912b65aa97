"""Finding the files of a corpus, on a file system or in a bucket, and checking that they belong together."""

import os
from typing import NamedTuple, TypeAlias

from megatron_ext.buckets import objects
from megatron_ext.buckets.urls import is_url
from megatron_ext.corpus.format import Header, read_header
from megatron_ext.corpus.remote import RemoteFile, RemoteIndex
from megatron_ext.corpus.sidecar import LOSS_MASK_SUFFIX, SUFFIX, Sidecar
from megatron_ext.corpus.storage import File, ReadMode, open_without_waiting
from megatron_ext.errors import ConfigError, CorpusError

CorpusFile: TypeAlias = File | RemoteFile


class CorpusFiles(NamedTuple):
    """`identity` is the same on all nodes that share the files, and different for a copy."""

    header: Header
    sidecar: Sidecar | None
    index_file: CorpusFile
    data: CorpusFile
    loss_mask: CorpusFile | None
    identity: tuple[object, ...]


def open_files(prefix: str, mode: ReadMode) -> CorpusFiles:
    files = _in_bucket(prefix, mode) if is_url(prefix) else _on_file_system(prefix, mode)
    header, sidecar = files.header, files.sidecar
    counts = (header.documents, header.sequences, header.tokens, header.dtype.name)
    if sidecar and (sidecar.documents, sidecar.sequences, sidecar.tokens, sidecar.dtype) != counts:
        raise stale_sidecar(prefix)
    _check_loss_mask(prefix + LOSS_MASK_SUFFIX, files)
    return files


def stale_sidecar(prefix: str) -> CorpusError:
    return CorpusError(
        f"{prefix} does not match its sidecar {prefix}{SUFFIX}: the corpus is damaged, or "
        "another tool has rewritten it. In the second case delete the sidecar."
    )


def _check_loss_mask(path: str, files: CorpusFiles) -> None:
    is_recorded = files.sidecar is not None and files.sidecar.loss_mask_checksum is not None
    if files.loss_mask is None:
        if is_recorded:
            raise CorpusError(f"{path} is missing, and says which tokens count. Copy it, or preprocess again.")
    elif files.sidecar and not is_recorded:
        raise CorpusError(f"{path} is from another corpus, as the sidecar records no loss mask. Move it away.")
    elif files.loss_mask.size != files.header.tokens:
        raise CorpusError(
            f"{path} has {files.loss_mask.size} bytes for {files.header.tokens} tokens: it is cut short, or from "
            "another corpus. Copy or preprocess the corpus again."
        )


def _on_file_system(prefix: str, mode: ReadMode) -> CorpusFiles:
    mask_path = prefix + LOSS_MASK_SUFFIX
    try:
        descriptor = open_without_waiting(prefix + ".idx")
        try:
            statuses = [os.fstat(descriptor), os.stat(prefix + ".bin")]
            header = read_header(prefix, descriptor, statuses[0].st_size, statuses[1].st_size)
        finally:
            os.close(descriptor)
        if os.path.lexists(mask_path):
            statuses.append(os.stat(mask_path))
    except OSError as error:
        message = f"there is no corpus at {prefix}: {error.filename or prefix + '.idx'}: {error.strerror}."
        raise CorpusError(message + _suggestion(prefix, os.path.exists(prefix + "_text_document.idx"))) from None
    sidecar = Sidecar.read(prefix)
    checksums = (sidecar.idx_checksum, sidecar.bin_checksum, sidecar.loss_mask_checksum) if sidecar else (None,) * 3
    return CorpusFiles(
        header=header,
        sidecar=sidecar,
        index_file=File(prefix + ".idx", statuses[0], "mmap" if mode == "mmap" else "cache", checksums[0]),
        data=File(prefix + ".bin", statuses[1], mode, checksums[1]),
        loss_mask=File(mask_path, statuses[2], mode, checksums[2]) if len(statuses) > 2 else None,
        identity=tuple((each.st_ino, each.st_size, each.st_ctime_ns) for each in statuses),
    )


def _in_bucket(prefix: str, mode: ReadMode) -> CorpusFiles:
    if mode == "cache":
        raise ConfigError(f'{prefix} is read range by range, so it has no mode "cache".')
    index, data, record, mask = objects.find(
        prefix + ".idx", prefix + ".bin", optional=(prefix + SUFFIX, prefix + LOSS_MASK_SUFFIX)
    )
    if index is None or data is None:
        (longer,) = objects.find(prefix + "_text_document.idx")
        message = f"there is no corpus at {prefix}: {prefix}{'.bin' if index else '.idx'} does not exist."
        raise CorpusError(message + _suggestion(prefix, longer is not None))
    index_file = RemoteIndex(index)
    with index_file.copy.open() as file:
        header = read_header(prefix, file.fileno(), index.size, data.size)
    return CorpusFiles(
        header=header,
        sidecar=Sidecar.parse(objects.local_copy(record).read_bytes(), record.url) if record else None,
        index_file=index_file,
        data=RemoteFile(data),
        loss_mask=RemoteFile(mask) if mask else None,
        identity=(index, data, mask),
    )


def _suggestion(prefix: str, has_longer_name: bool) -> str:
    return f" Did you mean {prefix}_text_document?" if has_longer_name else ""
