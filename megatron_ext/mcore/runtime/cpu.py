"""CPU mode: send Megatron's CUDA calls to the CPU. torch itself still sees that there is no CUDA device in use."""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable
from types import CodeType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.utils._device
from megatron.core.tensor_parallel import random as megatron_random

CPU = torch.device("cpu")
_FACTORIES = "empty zeros ones full rand randn randint tensor as_tensor arange eye linspace randperm"
_LIKE_FACTORIES = "empty_like zeros_like ones_like full_like rand_like randn_like"
_MEMORY = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved device_memory_used"
_NO_OPS = "set_device synchronize empty_cache reset_peak_memory_stats set_stream"
enabled = False


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.at = 0.0

    def record(self, *_: Any) -> None:
        self.at = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end.at - self.at)

    def query(self) -> bool:
        return True

    def wait(self, *_: Any) -> None:
        """CPU work is done by the time that its call returns."""

    synchronize = wait


class Stream(Event):
    wait_stream = wait_event = Event.wait

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def __enter__(self) -> "Stream":
        return self

    __exit__ = Event.wait


def _is_cuda(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            kwargs.pop("pin_memory", None)
            if _is_cuda(kwargs.get("device")):
                kwargs["device"] = CPU
        return function(*args, **kwargs)

    return redirected


def _caller() -> str:
    return str(sys._getframe(2).f_globals.get("__name__"))


@functools.cache
def _wants_an_index(code: CodeType) -> bool:
    return "cuda" in code.co_consts and "device" in code.co_names


def _current_device() -> torch.device | int:
    """The CPU itself, which every factory takes; but 0 for a function that may write torch.device("cuda", index)."""
    return 0 if _wants_an_index(sys._getframe(1).f_code) else CPU


def _redirect_tensors() -> None:
    torch.utils._device._device_constructors()  # cached, so `with torch.device("meta")` keeps knowing the originals
    for name in f"{_FACTORIES} {_LIKE_FACTORIES}".split():
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    move, type_of = _on_cpu(torch.Tensor.to), torch.Tensor.type

    def to(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return move(self, *((CPU, *args[1:]) if args and _is_cuda(args[0]) else args), **kwargs)

    def type_(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The optimizers compare this string with CUDA's."""
        result = type_of(self, *args, **kwargs)
        asked_by_megatron = isinstance(result, str) and _caller().startswith("megatron.")
        return result.replace("torch.", "torch.cuda.") if asked_by_megatron else result

    def unchanged(self: Any, *_: Any, **__: Any) -> Any:
        return self

    methods = {"to": to, "type": type_, "cuda": unchanged, "pin_memory": unchanged, "record_stream": unchanged}
    for name, method in methods.items():
        setattr(torch.Tensor, name, method)


def _redirect_cuda() -> None:
    stream = Stream()

    def constant(value: Any) -> Callable[..., Any]:
        return lambda *_, **__: value

    def start_up_only(pretended: Any, truth: Any) -> Callable[[], Any]:
        return lambda: pretended if _caller() == "megatron.training.initialize" else truth

    def set_rng_state(state: torch.Tensor, *_: Any, **__: Any) -> None:
        torch.set_rng_state(state)

    def get_rng_state(*_: Any, **__: Any) -> torch.Tensor:
        return torch.get_rng_state()

    properties = SimpleNamespace(name="CPU", major=0, minor=0, total_memory=0, multi_processor_count=1)
    replacements: dict[str, Any] = {
        **{name: constant(None) for name in _NO_OPS.split()},  # dynamo wants a function of its own for each name
        **{name: constant(0) for name in _MEMORY.split()},
        "is_available": start_up_only(True, False),
        "device_count": start_up_only(1, 0),
        "current_device": _current_device,
        "memory_stats": constant({}),
        "get_device_properties": constant(properties),
        "is_current_stream_capturing": constant(False),
        "Stream": Stream,
        "Event": Event,
        "current_stream": constant(stream),
        "default_stream": constant(stream),
        "stream": constant(contextlib.nullcontext()),
        "get_rng_state": get_rng_state,
        "set_rng_state": set_rng_state,
        "manual_seed": torch.default_generator.manual_seed,
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    if hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache = torch.accelerator.memory.empty_host_cache = constant(None)
    megatron_random._get_cuda_rng_state, megatron_random._set_cuda_rng_state = get_rng_state, set_rng_state
    # The two generators are now one, which Megatron would warn of at every dropout.
    logging.getLogger(megatron_random.__name__).addFilter(lambda record: "CPU RNG state" not in record.getMessage())


def _redirect_collectives() -> None:
    init, all_to_all, gather = dist.init_process_group, dist.all_to_all_single, dist.all_gather

    def init_process_group(backend: Any = None, *args: Any, device_id: Any = None, **kwargs: Any) -> None:
        init("gloo", *args, **kwargs)

    def all_to_all_single(
        output: Any,
        input: Any,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """gloo takes only lists of ints, and the MoE dispatcher passes arrays."""
        sizes: Any = (
            None if each is None else [int(n) for n in each] for each in (output_split_sizes, input_split_sizes)
        )
        return all_to_all(output, input, *sizes, *args, **kwargs)

    def all_gather(
        tensor_list: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, async_op: bool = False
    ) -> Any:
        """gloo wants parts of one size, and the MoE dispatcher's differ."""
        if async_op or len({part.shape for part in tensor_list}) == 1:
            return gather(tensor_list, tensor, group, async_op)
        tensor_list[dist.get_rank(group)].copy_(tensor)
        for part, source in zip(tensor_list, dist.get_process_group_ranks(group or dist.group.WORLD), strict=True):
            dist.broadcast(part, source, group)
        return None

    dist.init_process_group, dist.all_to_all_single, dist.all_gather = init_process_group, all_to_all_single, all_gather


def enable() -> None:
    """For the rest of the process."""
    global enabled
    if not enabled:
        enabled = True
        torch.compiler.set_stance("force_eager")  # compiling Megatron's fused functions needs a C++ compiler
        _redirect_tensors()
        _redirect_cuda()
        _redirect_collectives()
