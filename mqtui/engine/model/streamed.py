"""A model whose weights are read from its checkpoint on demand, and can be dropped again."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mqtui.engine.io.reader import Reader
from mqtui.engine.model.architecture import empty_model
from mqtui.engine.model.bindings import Binding, NameMapping, misfit


class StreamedModel:
    """Starts with no weights. Raises if the checkpoint's tensors and the model's parameters differ."""

    def __init__(
        self,
        reader: Reader,
        trust_remote_code: bool = False,
        *,
        to_generate: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.reader, self.device = reader, reader.device
        self.checkpoint = checkpoint = reader.checkpoint
        self.model = empty_model(checkpoint, trust_remote_code, to_generate=to_generate, dtype=dtype)
        self.bindings = NameMapping(self.model).bind(reader)
        self._paths = {module: name for name, module in self.model.named_modules()}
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
            self.targets[f"{checkpoint.tied_head.name}.weight"] = f"{self._paths[head]}.weight"
        self._in_fp32 = self.model._get_dtype_plan(self.model.dtype)
        self._empty = {name: tensor.to("meta") for name, tensor in self.model.state_dict().items()}
        self.names = set(self._empty)
        """The model's names for all that can be loaded."""
        self._order = {name: place for place, name in enumerate(self._empty)}
        self._held: dict[nn.Module, set[str]] = {}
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

    def attention(self, name: str) -> nn.Module | None:
        """The attention module with this name in the checkpoint, found through one of its projections."""
        children = (key for key in self.targets if key.rpartition(".")[0].rpartition(".")[0] == name)
        child = next(children, None)
        return self.owner(self.targets[child].rpartition(".")[0]) if child else None

    def names_in(self, *modules: nn.Module) -> set[str]:
        """The names of the parameters and buffers that these modules hold."""
        for module in set(modules) - self._held.keys():
            prefix = f"{self._paths[module]}.".lstrip(".")
            self._held[module] = self.names.intersection(module.state_dict(prefix=prefix))
        return set[str]().union(*map(self._held.__getitem__, modules))

    def parameter(self, key: str) -> Tensor:
        """What the model holds for a checkpoint tensor."""
        return self.model.get_parameter_or_buffer(self.targets[key])  # type: ignore[no-any-return]

    def load(self, names: Iterable[str]) -> None:
        """In the model's own order, so that the peak of memory is the same from run to run."""
        for name in sorted(names, key=self._order.__getitem__):
            self._load(name)

    def release(self, names: Iterable[str]) -> None:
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
        if (found := list(shape)) != (wanted := list(self._empty[name].shape)):
            cause = f"{key} of {self.checkpoint.name} is {found}, but its config.json calls for {wanted}."
            raise misfit(cause, key)

    def _assign(self, name: str, tensor: Tensor) -> None:
        owner, leaf = self.owner(name), name.rpartition(".")[2]
        if isinstance(getattr(owner, leaf), nn.Parameter) and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(owner, leaf, tensor)
