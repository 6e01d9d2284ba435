"""A model whose weights are read from its checkpoint on demand, and can be dropped again."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.engine.io.reader import Reader
from mqtui.engine.model.architecture import empty_model
from mqtui.engine.model.bindings import Binding, Names
from mqtui.errors import JobError


class StreamedModel:
    """Starts with no weights. Raises if the checkpoint's tensors and the model's parameters differ."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        reader: Reader,
        device: torch.device | str,
        trust_remote_code: bool = False,
        *,
        to_generate: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.device = torch.device(device)
        self.model = empty_model(checkpoint, trust_remote_code, to_generate=to_generate, dtype=dtype)
        names = Names(self.model)
        self.bindings = names.bind(checkpoint, reader)
        self.targets = {
            binding.sources[0].key: binding.targets[0] for binding in self.bindings if not binding.convert
        }
        """The model's name for each checkpoint tensor that it takes unchanged."""
        self._bound = {target: binding for binding in self.bindings for target in binding.targets}
        self._ties = {
            target: source
            for target, source in self.model.all_tied_weights_keys.items()
            if target not in self._bound
        }
        if checkpoint.tied_head and self._ties and (head := self.model.get_output_embeddings()):
            self.targets[f"{checkpoint.tied_head.name}.weight"] = f"{self.path_of(head)}.weight"
        self._in_fp32 = self.model._get_dtype_plan(self.model.dtype)
        self._empty = {name: tensor.to("meta") for name, tensor in self.model.state_dict().items()}
        self._loaded: set[str] = set()
        for name, buffer in self.model.named_buffers():
            self._assign(name, buffer.to(self.device))

    def linears(self) -> dict[str, nn.Linear]:
        """The model's linear layers by the checkpoint's module names, experts and a tied head included."""
        owners = {
            key.removesuffix(".weight"): self.owner(target)
            for key, target in self.targets.items()
            if key.endswith(".weight")
        }
        return {name: owner for name, owner in owners.items() if isinstance(owner, nn.Linear)}

    def owner(self, target: str) -> nn.Module:
        return self.model.get_submodule(target.rpartition(".")[0])

    def path_of(self, module: nn.Module) -> str:
        return next(str(name) for name, part in self.model.named_modules() if part is module)

    def parameter(self, key: str) -> Tensor:
        """What the model holds for a checkpoint tensor."""
        return self.model.get_parameter_or_buffer(self.targets[key])  # type: ignore[no-any-return]

    def load(self, wanted: Callable[[str], bool] = lambda _: True) -> None:
        """Read the parameters whose names in the model are wanted."""
        self.load_names(filter(wanted, self._empty))

    def release(self, wanted: Callable[[str], bool] = lambda _: True) -> None:
        self.release_names(filter(wanted, self._loaded))

    def load_names(self, names: Iterable[str]) -> None:
        for name in names:
            self._load(name)

    def release_names(self, names: Iterable[str]) -> None:
        for name in self._loaded.intersection(names):
            self._assign(name, self._empty[name])
            self._loaded.remove(name)

    def _load(self, name: str) -> None:
        if name in self._loaded:
            return
        if source := self._ties.get(name):
            self._load(source)
            self._assign(name, self.model.get_parameter(source))
            self._loaded.add(name)
        else:
            self._fill(self._bound[name])

    def _fill(self, binding: Binding) -> None:
        for name, tensor in binding.read():
            self.check_shape(binding.sources[0].key, name, tuple(tensor.shape))
            keep_fp32 = tensor.is_floating_point() and any(part in name for part in self._in_fp32)
            dtype = torch.float32 if keep_fp32 else self._empty[name].dtype
            # A converter may give views of one tensor, which dropping some of them would not free.
            self._assign(name, tensor.to(self.device, dtype, copy=bool(binding.convert)).contiguous())
            self._loaded.add(name)

    def check_shape(self, key: str, name: str, shape: tuple[int, ...]) -> None:
        if shape != self._empty[name].shape:
            raise JobError(
                f"{key} of {self.checkpoint.name} is {list(shape)}, but its config.json "
                f"calls for {list(self._empty[name].shape)}.",
                "Check that the two belong together.",
                code="tensors-do-not-fit-model",
                where=key,
            )

    def _assign(self, name: str, tensor: Tensor) -> None:
        owner, leaf = self.owner(name), name.rpartition(".")[2]
        if isinstance(getattr(owner, leaf), nn.Parameter) and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(owner, leaf, tensor)
