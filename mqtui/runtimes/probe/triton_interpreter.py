"""Lets Triton's interpreter run vLLM's own Triton kernels on BF16 and FP8."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

multiplied_types: set[str] = set()
"""The types of the left operands of all matrix products, since it was last cleared."""


def speed_up() -> None:
    """Skip the checks for overflow, and patch the language for a helper function only once in a launch."""
    from triton.runtime import interpreter

    builder, patch_language = interpreter.interpreter_builder, interpreter._patch_lang
    builder.options = replace(builder.options, sanitize_overflow=False)
    launch, patched = interpreter.GridExecutor.__call__, dict[Any, Any]()

    def patch_once(function: Any) -> Any:
        if function not in patched:
            patched[function] = patch_language(function)
        return patched[function]

    def launch_afresh(*arguments: Any, **named: Any) -> Any:
        patched.clear()
        return launch(*arguments, **named)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def support_narrow_floats() -> None:
    """The interpreter holds these as integers and would multiply those, so go through FP32 instead."""
    import triton.language as tl
    from triton.language.extra.cuda import libdevice
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    narrow = {
        tl.bfloat16: (torch.bfloat16, torch.int16, np.uint16),
        tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8, np.uint8),
    }
    plain_cast = InterpreterBuilder.cast_impl

    def widened(x: Any) -> Any:
        if not isinstance(x, TensorHandle) or x.dtype.scalar not in narrow:
            return x
        values = torch.from_numpy(np.array(x.data)).view(narrow[x.dtype.scalar][0])
        return TensorHandle(values.float().numpy(), tl.float32)

    def cast(builder: Any, x: Any, kind: Any, *_: Any) -> Any:
        if kind.scalar not in narrow:
            return plain_cast(builder, widened(x), kind)
        dtype, bits, storage = narrow[kind.scalar]
        limit = torch.finfo(dtype).max
        values = torch.from_numpy(np.array(widened(x).data, np.float32)).clamp(-limit, limit)
        return TensorHandle(values.to(dtype).view(bits).numpy().view(storage), kind.scalar)

    def in_fp32(method: Any, is_product: bool) -> Any:
        def call(builder: Any, x: Any, *rest: Any) -> Any:
            if is_product:
                multiplied_types.add(x.dtype.scalar.name)
            result = method(builder, widened(x), *map(widened, rest))
            is_rounded = not is_product and x.dtype.scalar in narrow and result.data.dtype != bool
            return cast(builder, result, x.dtype) if is_rounded else result

        return call

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast
    for name in ("create_dot", "binary_op", "unary_op"):
        setattr(InterpreterBuilder, name, in_fp32(getattr(InterpreterBuilder, name), name == "create_dot"))
    libdevice.round = lambda x: tl.where(x < 0, tl.ceil(x - 0.5), tl.floor(x + 0.5))
