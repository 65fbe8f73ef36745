"""A module without its tensors, from which each call builds a module of its own.

So the user's module is never touched or kept alive, and calls in different threads share nothing.
"""

import collections
import copy
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.utils import parametrize

from .arrays import RefusedError
from .huggingface import traceable_attributes

_PLAIN = {type(None), bool, int, float, str}
_DICTS = (dict, collections.OrderedDict)


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands for the module or the tensor that has this name."""

    name: str
    is_module: bool


@dataclasses.dataclass(frozen=True)
class _Call:
    """Stands for an object that refers to slots, and that `make(*args)` builds."""

    make: Callable[..., Any]
    args: tuple[Any, ...]


def _partial(f: Any, args: Any, kwargs: Any, attributes: Any) -> Any:
    vars(partial := functools.partial(f, *args, **kwargs)).update(attributes)
    return partial


def _mapped(f: Callable[[Any, str], Any], node: Any, name: str) -> Any:
    """Copies nested containers, with `f(leaf, name)` for each leaf."""
    kind = type(node)
    if kind in _PLAIN:
        return node
    if kind in _DICTS:
        return kind({key: _mapped(f, x, join(name, key)) for key, x in node.items()})
    if kind in (list, tuple):
        return kind(_mapped(f, x, join(name, i)) for i, x in enumerate(node))
    return set(node) if kind is set else f(node, name)


def join(name: str, key: Any) -> str:
    if key in ("_parameters", "_buffers", "_modules"):
        return name
    return f"{name}.{key}" if name else str(key)


# These two are no closures, since one that calls itself is a cycle, and would keep the weights.


class _Freezer:
    """Replaces the modules and tensors in an attribute by slots, and copies the rest.

    Attributes:
        pending: Each module that it has met so far, with its name.
    """

    def __init__(self, root: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> None:
        self.pending, self._tensors = list(root.named_modules()), tensors
        self._slots = {id(module): _Slot(name, True) for name, module in self.pending}
        for name, tensor in (*root.named_parameters(), *root.named_buffers()):
            if self._slots.setdefault(id(tensor), _Slot(name, False)).name == name:
                tensors[name] = tensor
        # Other objects, such as a configuration, are copied, but for what they hold of the module.
        self._memo = {id(x): x for x in (*root.modules(), *tensors.values())}

    def __call__(self, x: Any, name: str) -> Any:
        if id(x) in self._slots:
            return self._slots[id(x)]
        if isinstance(x, torch.Tensor):  # It is a plain attribute, or in a plain list.
            self._tensors.setdefault(name, x)
            return self._slots.setdefault(id(x), _Slot(name, False))
        if _is_rebuilt(x):
            self.pending.append((name, x))
            return self._slots.setdefault(id(x), _Slot(name, True))
        if isinstance(x, types.MethodType):
            return _Call(types.MethodType, (x.__func__, self(x.__self__, name)))
        if isinstance(x, weakref.ref) and id(x()) in self._slots:
            return _Call(weakref.ref, (self._slots[id(x())],))
        if type(x) is functools.partial:
            return _Call(_partial, _mapped(self, (x.func, x.args, x.keywords, vars(x)), name))
        try:
            return copy.deepcopy(x, self._memo)
        except (TypeError, RuntimeError):  # Such as a lock or an open file.
            return x


def _thaw(modules: Mapping[str, Any], tensors: Mapping[str, Any], x: Any, name: str) -> Any:
    if isinstance(x, _Slot):
        return (modules if x.is_module else tensors)[x.name]
    if isinstance(x, _Call):
        return x.make(*_mapped(functools.partial(_thaw, modules, tensors), x.args, name))
    return x


class Skeleton:
    """The classes and attributes of a module and its submodules, as they are now.

    Args:
        tensors: Gets each tensor once, under the first name that PyTorch gives it.
    """

    def __init__(self, root: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> None:
        freeze = _Freezer(root, tensors)
        self._modules: dict[str, tuple[type, dict[str, Any]]] = {}
        for name, module in freeze.pending:
            _check(module, name)
            state = {**traceable_attributes(vars(module)), "_compiled_call_impl": None}
            self._modules[name] = _class_of(module), _mapped(freeze, state, name)

    @property
    def kind(self) -> type:
        return self._modules[""][0]

    def build(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.nn.Module]:
        """New modules that hold these tensors, by name. The outermost one's is empty."""
        modules: dict[str, Any] = {name: object.__new__(m[0]) for name, m in self._modules.items()}
        thaw = functools.partial(_thaw, modules, tensors)
        for name, (_, state) in self._modules.items():
            vars(modules[name]).update(_mapped(thaw, state, name))
        return modules


def _is_rebuilt(x: Any) -> bool:
    """Whether it is a module to take apart. One that pickles itself and has no weights is not."""
    if not isinstance(x, torch.nn.Module):
        return False
    return type(x).__reduce__ is object.__reduce__ or bool([*x.parameters(), *x.buffers()])


def _class_of(module: torch.nn.Module) -> type:
    """The class that PyTorch makes for a parametrized module refers to that very module."""
    if not parametrize.is_parametrized(module):
        return type(module)

    def computed(name: str) -> property:
        return property(
            lambda self: self.parametrizations[name](),
            lambda self, value: self.parametrizations[name].right_inverse(value),
        )

    base = parametrize.type_before_parametrizations(module)
    return type(base.__name__, (base,), {name: computed(name) for name in module.parametrizations})


def _check(module: torch.nn.Module, name: str) -> None:
    which = f"its submodule {name!r}" if name else "it"
    if isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod"):
        raise RefusedError(
            f"{which} is compiled. Pass the module from before `torch.jit` or `torch.compile`."
        )
    if module._backward_hooks or module._backward_pre_hooks:
        raise RefusedError(
            f"{which} has a backward hook, which JAX's gradients would not run. Remove the hook. "
            "`jh.reap_grads` reads gradients."
        )
