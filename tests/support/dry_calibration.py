"""Run the real calibration on a simulated card without values, over a checkpoint of any size.

`simulated_cuda` must be installed. Files are counted instead of being read or written, but for the gradients.
"""

import gc
import json
from contextlib import ExitStack
from dataclasses import dataclass, field
from math import prod
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from mqtui import load_preset, open_checkpoint, resolve
from mqtui.engine.calibration import output_hessians, run, state
from mqtui.engine.context import RunContext
from mqtui.engine.hardware.devices import Hardware
from mqtui.engine.io import tensor_files
from mqtui.engine.io.reader import Reader
from mqtui.engine.model import storage
from mqtui.events import discard
from mqtui.preset.model import Calibration
from mqtui_kernels.backends import load_backend
from support import simulated_cuda, twins, valueless
from support.tiny import byte_tokenizer


@dataclass
class Files:
    """Stands in for the output too."""

    read_bytes: int = 0
    scratch_bytes: int = 0
    """All that is written beside the output."""
    modules: set = field(default_factory=set)
    done: dict = field(default_factory=dict)

    def write_module(self, module, encoded):
        assert encoded.quantized.codes.is_cpu
        self.modules.add(module.name)

    def commit(self, key):
        self.done[key] = None

    def abandon(self):
        pass


def twin_plan(folder, config, samples, length, preset="int4"):
    """For a sparse checkpoint of this config, on so many random tokens."""
    source = twins.write_decoder(folder / "source", config)
    byte_tokenizer().save_pretrained(source)
    rows = torch.randint(config["vocab_size"], (samples, length)).tolist()
    (folder / "text.json").write_text(json.dumps([{"input_ids": row} for row in rows]))
    text = Calibration(data=str(folder / "text.json"), samples=samples, sequence_length=length)
    plan = resolve(open_checkpoint(source), load_preset(preset).model_copy(update={"calibration": text}))
    return plan.with_method("guided")


def calibrate(plan, folder, device_bytes, host_bytes, emit=discard):
    """Returns the card, with its counts, and the files. No garbage is collected meanwhile."""
    files, counts = Files(), valueless.Counts()
    card = simulated_cuda.cards[0] = simulated_cuda.Card(device_bytes, counts=counts)

    def read(path, pieces):
        files.read_bytes += sum(data.nbytes for _, data in pieces)

    def save(saved, path):
        files.scratch_bytes += sum(leaf.nbytes for leaf in tree_leaves(vars(saved)) if torch.is_tensor(leaf))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def on_disk(tensor, _):
        files.scratch_bytes += tensor.nbytes
        return counts.exempt(torch.empty(prod(tensor.shape), dtype=tensor.dtype).view(tensor.shape))

    def write(path, content, real=output_hessians.write_atomically):
        files.scratch_bytes += len(content)
        real(path, content)

    with ExitStack() as stack:
        for patch in (
            mock.patch.object(tensor_files, "read_pieces", read),
            mock.patch.object(state.PassState, "save", save),
            mock.patch.object(storage, "_on_disk", on_disk),
            mock.patch.object(output_hessians, "write_atomically", write),
            mock.patch(
                "psutil.virtual_memory", lambda: SimpleNamespace(available=host_bytes, total=host_bytes)
            ),
            mock.patch("torch.nn.functional.scaled_dot_product_attention", valueless.attention),
        ):
            stack.enter_context(patch)
        gc.disable()
        stack.callback(gc.enable)
        hardware = Hardware(("cuda:0",), load_backend("triton"))
        reader = Reader(plan.checkpoint, hardware.backend, hardware.device)
        run.calibrate(plan, reader, files, folder / "work", RunContext(hardware, emit))
    return card, files
