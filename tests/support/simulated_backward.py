"""`torch.autograd.grad` for the simulated devices. torch's own engine asks CUDA for streams.

The graph and each node's formula are torch's, and run on the device. Only the walk is done here.
"""

from collections import defaultdict

import torch
from torch.autograd.graph import get_gradient_edge


def register_hook(tensor, hook):
    """A node that is called directly skips its tensors' hooks, so they are kept where `grad` finds them."""
    tensor.grad_fn.metadata.setdefault(tensor.output_nr, []).append(hook)


@torch.no_grad()
def grad(output, wanted, at_output):
    if at_output.device != output.device:
        raise RuntimeError(f"The gradient is on {at_output.device}, and its tensor on {output.device}")
    goal = get_gradient_edge(wanted)
    waiting = defaultdict(dict, {output.grad_fn: {output.output_nr: at_output}})
    # Nodes are numbered as they are made, so the latest one has all its gradients.
    while nodes := [node for node in waiting if node is not goal.node and node.next_functions]:
        node = max(nodes, key=lambda node: node._sequence_nr())
        given = waiting.pop(node)
        for index, gradient in given.items():
            for hook in node.metadata.get(index, ()):
                hook(gradient)
        results = node(*map(given.get, range(len(node._input_metadata))))
        results = results if isinstance(results, tuple) else (results,)
        for (earlier, index), gradient in zip(node.next_functions, results, strict=True):
            if earlier is not None and gradient is not None:
                expected = earlier._input_metadata[index]
                gradient = gradient.sum_to_size(expected.shape).to(expected.dtype)
                total = waiting[earlier].get(index)
                waiting[earlier][index] = gradient if total is None else total + gradient
    return (waiting[goal.node][goal.output_nr],)
