"""Two CUDA devices on the CPU, for torch's CPU or CUDA build. Their tensors hold real values.

Beside values, the simulation keeps what goes wrong on real cards: each has a capacity and a caching
allocator, each thread has a current device and stream, and whatever names no device lands on the current one.
Triton kernels run in Triton's interpreter. Nothing is asynchronous. A card that is given `counts` holds no
values, so that a model of any size runs on it.

`install` changes torch for the rest of the process, which must have TRITON_INTERPRET=1 from its start,
and must see no real GPU.
"""

import ctypes
import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._device import _device_constructors

from support import simulated_backward, valueless

aten = torch.ops.aten
_FACTORIES = (aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.linspace.default)
_FACTORIES += (aten.arange.default, aten.arange.start, aten.arange.start_step)
_TAKE_HOST_INDICES = (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)
_thread = threading.local()
_pinned = weakref.WeakSet()
_libraries = []


@dataclass
class Card:
    capacity: int = 24 << 30
    allocated: int = 0
    reserved: int = 0
    """What the allocator holds on to. It only shrinks on `empty_cache`."""
    peak: int = 0
    counts: valueless.Counts | None = None
    touched: bool = False
    launches: list = field(default_factory=list)
    """The stream of each kernel launch."""
    pageable_bytes: int = 0
    pinned_bytes: int = 0
    """Copied to and from the host."""
    storages: weakref.WeakSet = field(default_factory=weakref.WeakSet)
    lock: threading.RLock = field(default_factory=threading.RLock)

    def allocate(self, storage):
        with self.lock:
            if storage not in self.storages:
                if self.allocated + storage.nbytes() > self.capacity:
                    raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {storage.nbytes()}.")
                self.storages.add(storage)
                self.allocated += storage.nbytes()
                self.reserved = max(self.reserved, self.allocated)
                self.peak = max(self.peak, self.allocated)
                weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size_bytes):
        with self.lock:
            self.allocated -= size_bytes


cards = [Card(), Card()]


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return getattr(_thread, "device", 0) if index is None else index


def _card(device=None):
    """Any use gives the card a context, which takes its memory from whoever else uses it."""
    card = cards[_index(device)]
    card.touched = True
    return card


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    register_hook = simulated_backward.register_hook

    @staticmethod
    def __new__(cls, values, device):
        _card(device).allocate(values.untyped_storage())
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=device, **layout)
        tensor.on_host = values
        return tensor

    def __repr__(self):
        return f"{self.on_host} on {self.device}"

    def __getitem__(self, index):
        return super().__getitem__(_without_lists(index))

    def __setitem__(self, index, value):
        super().__setitem__(_without_lists(index), value)

    def __tensor_flatten__(self):
        return ["on_host"], self.device

    @staticmethod
    def __tensor_unflatten__(parts, device, *_):
        return DeviceTensor(parts["on_host"], device)

    def tolist(self):
        counts = _card(self.device).counts
        return (counts.read(self.on_host) if counts else self.on_host).tolist()

    def new_tensor(self, data, dtype=None, **_):
        return torch.tensor(data, dtype=dtype or self.dtype).to(self.device)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, *args, **(kwargs or {}))


def _without_lists(index):
    """torch would build an index from a list on the device, out of the dispatcher's sight."""
    if isinstance(index, tuple):
        return tuple(map(_without_lists, index))
    return torch.tensor(index, dtype=torch.long) if isinstance(index, list | range) else index


def _mapped(function, value):
    """Over the tensors in an operation's arguments or results. torch's own tree_map is ten times slower."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: _mapped(function, part) for key, part in value.items()}
    return (
        type(value)([_mapped(function, part) for part in value]) if isinstance(value, list | tuple) else value
    )


def _unwrapped(tree):
    return _mapped(lambda tensor: getattr(tensor, "on_host", tensor), tree)


def _dispatch(operation, *args, **kwargs):
    tensors = []
    _mapped(tensors.append, (args, kwargs))
    if operation in _TAKE_HOST_INDICES:
        tensors = [tensor for tensor in tensors if tensor.is_cuda or not any(tensor is i for i in args[1])]
    places = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.ndim}
    if len(places) > 1 and operation is not aten.copy_.default:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {places}")
    target = kwargs.get("device") or next(tensor.device for tensor in tensors if tensor.is_cuda)
    if target.type == "cuda":
        target = torch.device("cuda", _index(target))
    counts = cards[_index(target if target.type == "cuda" else tensors[0].device)].counts
    if target.type == "cuda" and "device" in kwargs:
        kwargs["device"] = torch.device("meta" if counts else "cpu")
    kwargs.pop("pin_memory", None)
    values = _unwrapped(args), _unwrapped(kwargs)
    result = counts.run(operation, *values) if counts else operation(*values[0], **values[1])
    if operation is aten.copy_.default:
        _count_transfer(*args[:2])
    elif operation is aten._to_copy.default and target.type != "cuda":
        _count_transfer(args[0], result)
    given = {id(_unwrapped(tensor)): tensor for tensor in tensors} if operation._schema.is_mutable else {}

    def wrap(values):
        if (same := given.get(id(values))) is None:
            return DeviceTensor(values, target) if target.type == "cuda" else values
        if (same.shape, same.stride()) != (values.shape, values.stride()):
            same.data = DeviceTensor(values, same.device)  # after an operation such as `squeeze_`
        return same

    return _mapped(wrap, result)


def _count_transfer(*pair):
    host, device = sorted(pair, key=lambda tensor: tensor.is_cuda)
    if device.is_cuda and not host.is_cuda:
        if host.untyped_storage() in _pinned:
            _card(device.device).pinned_bytes += host.nbytes
        else:
            _card(device.device).pageable_bytes += host.nbytes


def _empty(*args, pin_memory=False, real=torch.empty, **kwargs):
    tensor = real(*args, **kwargs)
    if pin_memory:
        _card()
        _pinned.add(tensor.untyped_storage())
    return tensor


def _from_data(real, data, *args, device=None, pin_memory=False, **kwargs):
    if device is None or torch.device(device).type != "cuda":
        return real(data, *args, device=device, **kwargs)
    return real(_unwrapped(data), *args, **kwargs).to(device)


def _grad(output, *args, real=torch.autograd.grad):
    return (simulated_backward.grad if output.is_cuda else real)(output, *args)


def _set_device(device):
    _thread.device = _index(device)


@contextmanager
def _on_device(device):
    before = _index()
    _set_device(device)
    try:
        yield
    finally:
        _set_device(before)


class _Stream:
    def __init__(self, device=None, **_):
        self.card = _card(device)


def _memory_info(device=None):
    card = _card(device)
    return card.capacity - card.reserved, card.capacity


def _empty_cache():
    for card in cards:
        card.reserved = card.allocated


def _interpret_on_the_device():
    from triton.runtime.interpreter import GridExecutor

    def launch(executor, *args, real=GridExecutor.__call__, **kwargs):
        places = {argument.device for argument in args if isinstance(argument, torch.Tensor)}
        if places != {torch.device("cuda", _index())}:
            raise RuntimeError(f"A kernel launched on cuda:{_index()} cannot reach tensors on {places}")
        stream = getattr(_thread, "stream", None)
        _card().launches.append(stream if stream and stream.card is _card() else None)
        if counts := _card().counts:
            counts.launch(executor.fn.__name__, args)
        else:
            real(executor, *_unwrapped(args), **kwargs)

    GridExecutor.__call__ = launch


def install():
    # Before it dispatches, torch selects the device in C++. The CPU's way of doing so, nothing, will do.
    c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
    selectors = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    selectors[1] = selectors[0]
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for operation in _FACTORIES:
        library.impl(operation, partial(_dispatch, operation), "CUDA")
    # `with torch.device(...)` lists the factories once, and must list the real ones. If it misses them,
    # transformers takes its meta model for a real one and leaves the rotary frequencies uninitialised.
    _device_constructors()
    torch.empty, torch.autograd.grad = _empty, _grad
    torch.tensor, torch.as_tensor = partial(_from_data, torch.tensor), partial(_from_data, torch.as_tensor)
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: True,
        device_count=lambda: len(cards),
        current_device=_index,
        set_device=_set_device,
        device=_on_device,
        device_of=lambda tensor: _on_device(tensor.device),
        Stream=_Stream,
        set_stream=partial(setattr, _thread, "stream"),
        synchronize=_card,
        mem_get_info=_memory_info,
        empty_cache=_empty_cache,
        memory_allocated=lambda device=None: cards[_index(device)].allocated,
        memory_reserved=lambda device=None: cards[_index(device)].reserved,
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda *_, **__: True,
        get_device_capability=lambda device=None: (8, 0),
        get_device_properties=lambda device=None: SimpleNamespace(
            name="Simulated", major=8, minor=0, total_memory=cards[_index(device)].capacity
        ),
    )
    vars(torch.accelerator).update(
        is_available=lambda: True,
        current_accelerator=lambda *_, **__: torch.device("cuda"),
        current_device_index=_index,
        empty_cache=_empty_cache,
    )
    _interpret_on_the_device()
