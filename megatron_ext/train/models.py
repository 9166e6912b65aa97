"""Models that come with weights: from Hugging Face, or from a checkpoint. All ranks call these functions."""

import os
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from megatron_ext.background import Task
from megatron_ext.checkpoint.restore import verify
from megatron_ext.corpus.sidecar import TokenizerRecord
from megatron_ext.distcp.pieces import Piece
from megatron_ext.errors import ConfigError, ResumeError
from megatron_ext.files import StrPath
from megatron_ext.mcore.checkpoint.reader import TensorReader, fill_weights
from megatron_ext.mcore.model.architecture import architecture_of, gpt_keywords
from megatron_ext.mcore.model.chunks import Chunk, unwrap
from megatron_ext.mcore.model.gpt import build_gpt
from megatron_ext.mcore.runtime import fake
from megatron_ext.parallel import World
from megatron_ext.runfolder.folder import reading
from megatron_ext.runfolder.manifest import Origin
from megatron_ext.weights import configs, importer
from megatron_ext.weights.pretrained import Pretrained
from megatron_ext.weights.saved import SavedModel, find_checkpoints


def from_pretrained(world: World, name: StrPath, *, revision: str | None = None, **keywords: Any) -> list[Chunk]:
    """Build a Hugging Face model on this layout, with its weights. Each rank reads only its own part of them.

    Args:
        world: From `initialize`.
        name: A folder, or a name on the hub.
        revision: A branch, tag or commit on the hub.
        **keywords: Further arguments of `build_gpt`, such as `bf16`. One that contradicts config.json is refused.

    Returns:
        The chunks, as from `build_gpt`. They compute in fp32 unless a keyword says otherwise.
    """
    return build_pretrained(world, world.from_rank_0(lambda: Pretrained.find(name, revision)), keywords)


def load_model(world: World, run: StrPath, *, step: int | None = None, **keywords: Any) -> list[Chunk]:
    """Build the model of a checkpoint on this layout, with its weights. It needs no plan and no optimizer.

    Args:
        world: From `initialize`.
        run: A run folder or one checkpoint, ours or of Megatron's own loop.
        step: Which checkpoint of the folder. By default, the newest.
        **keywords: Further arguments of `build_gpt`, such as `bf16`. Give `forward_only=False` to train the model.

    Returns:
        The chunks, with dropout off. They compute in fp32 unless a keyword says otherwise.
    """
    saved = world.from_rank_0(lambda: SavedModel.read(find_checkpoints(run, step)[0]).completed({}))
    return build_saved(world, saved, keywords)


def build_pretrained(world: World, pretrained: Pretrained, keywords: Mapping[str, Any]) -> list[Chunk]:
    """The work of `from_pretrained`."""
    own = gpt_keywords(pretrained.architecture) | configs.training_defaults(pretrained.origin.config)
    del own["make_vocab_size_divisible_by"]
    if keywords.get("moe_router_load_balancing_type") in ("sinkhorn", "none"):
        own.pop("moe_aux_loss_coeff", None)
    chunks = build_gpt(world, **{**own, "mask_vocab_padding": True, **keywords})
    unwrap(chunks[0]).has_default_balancing = "moe_aux_loss_coeff" in own.keys() - keywords.keys()
    adopt(chunks, pretrained)
    load_pretrained(world, chunks, pretrained)
    return chunks


def build_saved(world: World, saved: SavedModel, keywords: Mapping[str, Any]) -> list[Chunk]:
    """The work of `load_model`."""
    own = gpt_keywords(saved.architecture) | {"forward_only": True}
    with reading(saved.path):
        if saved.manifest and not fake.current:
            verify(world, saved.path, saved.manifest)
        own["multi_latent_attention"] = world.from_rank_0(saved.has_latent_attention)
    chunks = build_gpt(world, **{**own, **keywords})
    built = architecture_of(chunks[0]).without_idle()
    for name, stored, running in saved.architecture.without_idle().differences(built):
        raise ResumeError(f"{saved.path} holds a model with {name} {stored}, and this one has {running}.")
    if not fake.current:
        with reading(saved.path):
            reader = TensorReader(world, saved.path)
            reader.check_all_used(chunks)
            reader.load_weights(chunks)
    _mark(chunks, saved.manifest.origin if saved.manifest else None, saved.tokenizer)
    for chunk in chunks:
        chunk.eval()
    return chunks


def adopt(chunks: list[Chunk], pretrained: Pretrained, free: Collection[str] = ()) -> None:
    """Refuse a model that is not the pretrained one, `free` settings aside. Its checkpoints record the origin."""
    model = architecture_of(chunks[0])
    misfits = [each for each in configs.differences(pretrained.architecture, model) if each.name not in free]
    for name, theirs, ours in misfits:
        raise ConfigError(f"the model {pretrained.origin.name} has {name} {theirs}, and this one has {ours}.")
    if model.vocab_size != model.unpadded_vocab_size and not model.padding_is_masked:
        raise ConfigError("a pretrained model needs mask_vocab_padding, or the padding would change its loss.")
    _mark(chunks, pretrained.origin, pretrained.origin.tokenizer)


def load_pretrained(world: World, chunks: list[Chunk], pretrained: Pretrained) -> None:
    """Rank 0 downloads first, so that nodes which share its cache need not."""
    if fake.current:
        return
    for downloads in (world.rank == 0, os.environ.get("LOCAL_RANK", "0") == "0"):
        Task(world, partial(_download, pretrained if downloads else None)).result()
    catalogue = world.from_rank_0(lambda: importer.catalogue_of(pretrained))

    def fill(pieces: list[Piece]) -> None:
        Task(world, lambda _: importer.fill(pretrained, catalogue, pieces)).result()

    fill_weights(chunks, fill)


def _download(pretrained: Pretrained | None, task: Task[None]) -> None:
    if pretrained:
        pretrained.download(task.beat)


def _mark(chunks: list[Chunk], origin: Origin | None, tokenizer: TokenizerRecord | None) -> None:
    """For `chunks.origin_of` and `chunks.tokenizer_of`."""
    for chunk in chunks:
        unwrap(chunk).weights_origin = origin
        unwrap(chunk).weights_tokenizer = tokenizer
