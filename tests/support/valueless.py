"""Runs and counts the operations of a simulated card whose tensors have shapes and no values.

What the host reads from such a card says that all is well: flags are true, integers zero and floats one.
Tokens are spread evenly over the experts.
"""

import weakref
from dataclasses import dataclass, field

import torch
from torch.nn.functional import scaled_dot_product_attention

aten = torch.ops.aten
META = torch.device("meta")
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.addmm_: 1, aten.baddbmm_: 1}
"""With the place of the left matrix."""


@dataclass
class Counts:
    flops: float = 0
    fp32_flops: float = 0
    memory_bytes: int = 0
    """Read and written on the card."""
    operations: int = 0
    """All but views."""
    sequential_steps: int = 0
    """Within the kernels of GPTQ's column loop, which wait for one another."""
    transferred_bytes: int = 0
    syncs: int = 0
    """Where the host waits for the card: for a value, or for a blocking copy in either direction."""
    host_bytes: int = 0
    peak_host_bytes: int = 0
    """Of the tensors that came from the card or went to it."""
    _on_host: weakref.WeakSet = field(default_factory=weakref.WeakSet)

    def hold(self, tensor):
        if (storage := tensor.untyped_storage()) not in self._on_host:
            self._on_host.add(storage)
            self.host_bytes += storage.nbytes()
            self.peak_host_bytes = max(self.peak_host_bytes, self.host_bytes)
            weakref.finalize(storage, self._drop, storage.nbytes())

    def exempt(self, tensor):
        """For a tensor that stands for a file."""
        self._on_host.add(tensor.untyped_storage())
        return tensor

    def _drop(self, size_bytes):
        self.host_bytes -= size_bytes

    def transfer(self, on_host, non_blocking):
        self.transferred_bytes += on_host.nbytes
        self.syncs += not non_blocking
        self.hold(on_host)

    def read(self, tensor):
        self.syncs += 1
        if hasattr(tensor, "known"):
            return tensor.known
        return torch.full(tensor.shape, tensor.dtype == torch.bool or tensor.is_floating_point()).to(
            tensor.dtype
        )

    def launch(self, name, arguments):
        """Of a Triton kernel."""
        self.operations += 1
        self.memory_bytes += sum(value.nbytes for value in arguments if isinstance(value, torch.Tensor))
        if name == "ldlq":
            self.sequential_steps += arguments[0].shape[1]
        elif name == "two_sided_ldlq":
            *_, block_rows, variant = arguments
            tiles = -(-block_rows // variant.tile_groups)
            self.sequential_steps += tiles * (arguments[0].shape[1] + variant.tile_groups + tiles // 2)

    def run(self, operation, args, kwargs):
        """On meta tensors, which stand for the card's, and the host's own."""
        if operation is aten._local_scalar_dense.default:
            return self.read(args[0]).item()
        if operation is aten.copy_.default and not (args[0].is_meta and args[1].is_meta):
            self.transfer(args[1] if args[0].is_meta else args[0], args[2:] == (True,))
            return args[0]
        if operation is aten._to_copy.default and kwargs.get("device", META) != args[0].device:
            dtype = kwargs.get("dtype") or args[0].dtype
            result = torch.empty(
                args[0].shape, dtype=dtype, device=kwargs["device"]
            )  # never touched, so free
            self.transfer(args[0] if result.is_meta else result, kwargs.get("non_blocking"))
            return result
        if operation is aten.bincount.default:
            self.syncs += 1
            result = torch.empty(count := args[2], dtype=torch.int64, device=META)
            result.known = (torch.arange(count + 1) * len(args[0]) // count).diff()
            return result
        if operation.is_view:
            return operation(*args, **kwargs)
        return self._computed(operation, args, kwargs)

    def _computed(self, operation, args, kwargs):
        """torch works out many shapes in Python, so each kind of call is made only once."""
        key = operation, _signature(args), _signature(tuple(kwargs.items()))
        if key not in _known:
            result = operation(*args, **kwargs)
            moved = _size_bytes((args, tuple(kwargs.values()))) + _size_bytes(result)
            if operation.overloadpacket in (aten.index_select, aten.embedding, aten.index):
                moved = 2 * _size_bytes(result)
            elif operation.overloadpacket is aten.index_copy_:
                moved = 2 * args[3].nbytes
            elif "empty" in operation.__name__:
                moved = 0
            if operation._schema.is_mutable and not isinstance(result, torch.Tensor):
                self._add(*_flops(operation, args), moved)
                return result
            _known[key] = _signature(result), (*_flops(operation, args), moved)
        layout, work = _known[key]
        self._add(*work)
        return kwargs.get("out", args[0]) if operation._schema.is_mutable else _rebuilt(layout)

    def _add(self, flops, fp32_flops, memory_bytes):
        self.flops, self.fp32_flops = self.flops + flops, self.fp32_flops + fp32_flops
        self.memory_bytes += memory_bytes
        self.operations += bool(memory_bytes)


_known = {}


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **options):
    """A real card never holds the whole matrix of scores. A CPU build of torch would give it one."""
    if not query.is_cuda:
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **options
        )
    return _ATTENTION(query, key, value, dropout_p, is_causal, scale=scale)[0]


def _signature(value):
    if isinstance(value, torch.Tensor):
        return torch.Tensor, value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else value


def _rebuilt(layout):
    if not isinstance(layout, tuple):
        return layout
    if layout[0] is torch.Tensor:
        return torch.empty_strided(layout[1], layout[2], dtype=layout[3], device=META)
    return tuple(map(_rebuilt, layout))


def _size_bytes(value):
    if isinstance(value, list | tuple):
        return sum(map(_size_bytes, value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def _flops(operation, args):
    """In 16 bits, and in fp32."""
    packet = operation.overloadpacket
    if packet in _PRODUCTS:
        left, right = args[_PRODUCTS[packet] :][:2]
        flops = 2 * left.numel() * right.shape[-1]
    elif operation in (_ATTENTION, _ATTENTION_BACKWARD):
        flops = (2 if operation is _ATTENTION else 5) * args[0].numel() * args[0].shape[2]  # causal
    elif packet is aten.linalg_cholesky_ex:
        flops = len(args[0]) ** 3 / 3
    elif packet is aten.linalg_solve_triangular:
        flops = args[1].numel() * len(args[0])
    else:
        return 0, 0
    return (0, flops) if args[0].dtype == torch.float32 else (flops, 0)
