"""Reading a checkpoint into live models and optimizers, whatever the layout that wrote it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from megatron.core.optimizer import MegatronOptimizer

from megatron_ext.errors import ResumeError
from megatron_ext.files import naming
from megatron_ext.mcore.checkpoint import optimizer_state, table_of_contents
from megatron_ext.mcore.checkpoint.data_files import StoredTensor
from megatron_ext.mcore.checkpoint.pieces import Piece, Shape
from megatron_ext.mcore.checkpoint.state import state_of_chunk
from megatron_ext.mcore.checkpoint.table_of_contents import Place, StoredBoxes
from megatron_ext.mcore.model.chunks import Chunk, gather_weights
from megatron_ext.mcore.optim.main_weights import Weight, distributed_weights
from megatron_ext.parallel import World
from megatron_ext.runfolder.manifest import OptimizerCounters

_MAIN_WEIGHTS = re.compile(r"optimizer\.state\.(?:fp32_param|param)\.(.*)")
_SAMPLE = 256  # the elements of each main weight that are compared with the model's
_ROUNDING = 0.05  # their relative distance is far below this in any precision
_UNDERFLOW = 1e-5  # fp16 rounds the smallest weights to 0


class _Overlap(NamedTuple):
    """The part of a stored box that a piece needs."""

    place: Place
    stored_shape: Shape
    part: tuple[slice, ...]
    into: torch.Tensor


class TensorReader:
    """Rank 0 reads the table of contents, and each rank the values that it needs. All methods are collectives."""

    def __init__(self, world: World, folder: Path) -> None:
        self._world = world
        self._folder = folder
        self._contents = world.from_rank_0(lambda: table_of_contents.read(folder))

    def load_weights(self, chunks: list[Chunk]) -> None:
        gather_weights(chunks)  # or a gather in flight could overwrite what is loaded
        states = [state_of_chunk(chunk) for chunk in chunks]
        self.fill(piece for state in states for piece in state.pieces)
        for state in states:
            state.accept()

    def load_optimizer(self, optimizer: MegatronOptimizer, chunks: list[Chunk], counters: OptimizerCounters) -> None:
        members = optimizer_state.active_members(optimizer)
        states = [optimizer_state.state_of_member(each, chunks, counters.stacked, loading=True) for each in members]
        weights = [weight for member in members for weight in distributed_weights(member)]
        samples = [weight.part.detach()[:_SAMPLE].to(torch.float32, copy=True) for weight in weights]
        self.fill(self._under_stored_name(piece) for state in states for piece in state.pieces)
        for member, state in zip(members, states, strict=True):
            state.accept()
            optimizer_state.restore_counters(self._world, member, counters)
        with self._world.together():
            self._check_main_weights(weights, samples)

    def fill(self, pieces: Iterable[Piece]) -> None:
        """Read the pieces' values. Nothing is read unless the checkpoint has all that every rank wants."""
        by_file: dict[str, list[_Overlap]] = defaultdict(list)
        with self._world.together():
            for piece in pieces:
                for overlap in self._overlaps(piece):
                    by_file[overlap.place.file].append(overlap)
        with self._world.together():
            for name, overlaps in by_file.items():
                _read_file(self._folder / name, sorted(overlaps, key=lambda overlap: overlap.place))

    def _check_main_weights(self, weights: list[Weight], of_model: list[torch.Tensor]) -> None:
        """Find a state that was saved without the work-around `state_shifted_by_bucket_padding`."""
        misfits = []
        for weight, sample in zip(weights, of_model, strict=True):
            distance = (weight.main.detach()[:_SAMPLE] - sample).norm()
            misfits.append(distance > _ROUNDING * sample.norm() + _UNDERFLOW)
        if misfits and torch.stack(misfits).any():
            raise ResumeError(
                f"the optimizer's state in {self._folder} does not belong to the weights there. Megatron up to 0.20 "
                "could save it shifted, with the distributed optimizer and overlap_grad_reduce. The weights are "
                "intact: begin a new run from them with finetune (--finetune --load)."
            )

    def _under_stored_name(self, piece: Piece) -> Piece:
        """The fp32 weights have another name with the distributed optimizer, and in plain fp32 they are the model's."""
        match = _MAIN_WEIGHTS.fullmatch(piece.key)
        if match is None:
            return piece
        names = (f"optimizer.state.param.{match[1]}", f"optimizer.state.fp32_param.{match[1]}")
        return replace(piece, key=next((name for name in names if name in self._contents.tensors), match[1]))

    def _overlaps(self, piece: Piece) -> Iterator[_Overlap]:
        if not piece.data.numel():
            return
        stored = self._boxes_of(piece)
        corner = np.array(piece.offset, np.int64)
        starts = np.maximum(stored.starts, corner)
        stops = np.minimum(stored.stops, corner + np.array(piece.data.shape, np.int64))
        found = 0
        for row in np.flatnonzero((starts < stops).all(axis=1)):
            file, start, length = stored.places[row].tolist()
            origin = stored.starts[row]
            into = piece.data[_slices(starts[row] - corner, stops[row] - corner)]
            found += math.prod(into.shape)
            yield _Overlap(
                place=Place(self._contents.files[file], start, length),
                stored_shape=tuple((stored.stops[row] - origin).tolist()),
                part=_slices(starts[row] - origin, stops[row] - origin),
                into=into,
            )
        if found != piece.data.numel():
            raise ResumeError(f"{self._folder} is damaged: its parts of {piece.key} do not cover that tensor once.")

    def _boxes_of(self, piece: Piece) -> StoredBoxes:
        stored = self._contents.tensors.get(piece.key)
        misfit = f"{self._folder} does not fit this model or optimizer: {piece.key}"
        if stored is None:
            raise ResumeError(f"{misfit} has the shape {piece.whole_shape} here, and is not in it.")
        if stored.shape != piece.whole_shape:
            raise ResumeError(f"{misfit} has the shape {piece.whole_shape} here, and {stored.shape} there.")
        dtypes = {stored.dtype, piece.data.dtype}
        if torch.int16 in dtypes and len(dtypes) > 1:  # the low halves of fp32 weights, which no cast makes whole
            raise ResumeError(
                f"{misfit} is {piece.data.dtype} here, and {stored.dtype} there. Keep use_precision_aware_optimizer "
                "and store_param_remainders as they were."
            )
        return stored


def _slices(starts: Iterable[int], stops: Iterable[int]) -> tuple[slice, ...]:
    return tuple(slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True))


@torch.no_grad()
def _read_file(path: Path, overlaps: list[_Overlap]) -> None:
    with naming(path), open(path, "rb", buffering=0) as file:
        for overlap in overlaps:
            try:
                stored = StoredTensor(file.fileno(), overlap.place.start, overlap.place.length)
                stored.read(stored.outline.view(overlap.stored_shape)[overlap.part], overlap.into)
            except (OSError, MemoryError):
                raise
            except Exception as error:
                raise ResumeError(f"{path} is damaged at byte {overlap.place.start}: {error!s:.200}") from None
