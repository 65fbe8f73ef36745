"""`from_torch`, and the function that it returns."""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from .. import _jax
from .._base import UnsupportedError, UsageError, closest
from .._frameworks import Member, call_member
from .arguments import converted
from .arrays import X64, RefusedError, jax_dtype, loses_digits, to_jax
from .autograd import custom_functions
from .dispatch import Lowering
from .numbers import blaming, check_exact_types
from .sharding import with_automatic_sharding
from .sites import call_with_sites
from .skeleton import Skeleton
from .state import attributes_of, changed_attributes, check_attributes, updated_weights
from .tensors import Tensor, wrap
from .trees import register_known_classes, to_arrays, to_tensors

_WRAPPER = """`from_torch` takes a `torch.nn.Module`, but got the method `{kind}.{method}`. For \
`forward`, pass the module itself. For another method, pass a module that calls it:

    class Wrapper(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, *args, **kwargs):
            return self.model.{method}(*args, **kwargs)

Names of sites then start with `model/`."""


def from_torch(module: Any, updates: bool) -> tuple["TorchFunction", dict[str, jax.Array]]:
    if isinstance(owner := getattr(module, "__self__", None), torch.nn.Module):
        raise UsageError(_WRAPPER.format(kind=type(owner).__name__, method=module.__name__))
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"`from_torch` takes a `torch.nn.Module`, but got {module!r:.60}.")
    tensors: dict[str, torch.Tensor] = {}
    try:
        skeleton = Skeleton(getattr(module, "_orig_mod", module), tensors)  # Of `torch.compile`.
        weights = {name: _weight(name, tensor) for name, tensor in tensors.items()}
    except RefusedError as refusal:
        raise UsageError(f"Cannot convert this `{type(module).__name__}`: {refusal}") from None
    register_known_classes()
    return TorchFunction(skeleton, tensors, updates), weights


def _weight(name: str, tensor: torch.Tensor) -> jax.Array:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise RefusedError(f"{name!r} has no values yet. Load them, or call a lazy module once.")
    if loses_digits(tensor.dtype):
        raise RefusedError(f"{name!r} is {tensor.dtype}. {X64}, or pass `module.float()`.")
    return to_jax(tensor)


class TorchFunction:
    """`apply(weights, *args, rng=None, **kwargs)` calls a PyTorch module on JAX arrays."""

    def __init__(
        self, skeleton: Skeleton, tensors: Mapping[str, torch.Tensor], updates: bool
    ) -> None:
        self.__name__ = skeleton.kind.__name__
        self._skeleton, self._updates = skeleton, updates
        self._types = {name: (tuple(x.shape), x.dtype) for name, x in tensors.items()}
        self._parameters = {n for n, x in tensors.items() if isinstance(x, torch.nn.Parameter)}
        self._trainable = {name for name, x in tensors.items() if x.requires_grad}
        # A hook may close over the module's own tensors. Those then stand for their weights.
        self._originals = weakref.WeakValueDictionary(tensors)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_originals": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        register_known_classes()

    def __repr__(self) -> str:
        return f"from_torch({self.__name__})"

    def __call__(self, weights: Any, /, *args: Any, rng: Any = None, **kwargs: Any) -> Any:
        self._check(weights)
        if rng is not None and not hasattr(rng, "dtype"):
            raise UsageError(f"`rng` must be a key, such as `jax.random.key(0)`, not {rng!r:.60}.")
        return with_automatic_sharding(self._run, dict(weights), args, kwargs, rng)

    def _run(self, weights: dict[str, Any], args: Any, kwargs: Any, rng: Any) -> Any:
        lowering = Lowering(rng)
        with self._explaining(""), lowering.running(), custom_functions():
            tensors = {name: self._tensor(name, weights[name], lowering) for name in self._types}
            lowering.stand_ins = {id(x): tensors[name] for name, x in self._originals.items()}
            modules = self._skeleton.build(tensors)
            call = functools.partial(self._call, modules, lowering, args, kwargs)
            before = attributes_of(modules)
            out, steps = call()
            out, after = lowering.checked(out), attributes_of(modules)
            updated = updated_weights(tensors, before, after)
            state = [n for n, x in updated.items() if not (x is tensors[n] and x.cell.is_scratch)]
            if state and not self._updates:
                raise _lost_update(state[0], any(module.training for module in modules.values()))
            if self._updates:
                new = {name: x.jax() for name, x in updated.items()}
                out = out, {**weights, **(new and lowering.checked(new))}
            # A weight that is replaced by a tensor is among those updates, or was never read.
            replaced = {name for name in tensors if isinstance(after.get(name), Tensor)}
            if names := [n for n in changed_attributes(before, after) if n not in replaced]:
                check_attributes(names, modules, lambda: call()[1] == steps, bool(state))
        return out

    def _call(
        self, modules: Mapping[str, Any], lowering: Lowering, args: Any, kwargs: Any
    ) -> tuple[Any, list[Any]]:
        """The module's result, and the operations that it ran."""
        lowering.steps = []
        args, kwargs, numbers = converted(modules[""], args, kwargs, lowering.copy_of)
        check_exact_types(numbers, modules.values())
        named = dict(modules[""].named_modules())
        own = {name: vars(m)["forward"] for name, m in named.items() if "forward" in vars(m)}
        for name, module in named.items():
            vars(module)["forward"] = self._scoped(module, name.replace(".", "/"))
        try:
            with blaming(numbers):
                return to_arrays(modules[""](*args, **kwargs), lowering.lift), lowering.steps
        finally:
            for name, module in named.items():  # Breaks a cycle that would hold the weights.
                vars(module).pop("forward", None)
                vars(module).update({"forward": own[name]} if name in own else {})

    def _check(self, weights: Any) -> None:
        if not isinstance(weights, Mapping):
            raise UsageError(
                "The first argument must be the weights that `from_torch` returned, as in "
                f"`apply(weights, x)`, but got {weights!r:.60}."
            )
        for name in sorted(weights.keys() - self._types.keys())[:1]:
            raise UsageError(
                f"`{self.__name__}` has no weight {name!r}. Tied weights have only their first "
                f"name. The closest are {', '.join(map(repr, closest(name, self._types)))}."
            )
        for name, (shape, _) in self._types.items():
            if (found := np.shape(weights[name]) if name in weights else "missing") != shape:
                raise UsageError(f"The weight {name!r} should have shape {shape}, and is {found}.")

    def _tensor(self, name: str, weight: Any, lowering: Lowering) -> Tensor:
        array = to_tensors(weight, lowering.copy_of)
        array = array.jax() if isinstance(array, Tensor) else jnp.asarray(array)
        dtype = self._types[name][1]
        tensor = wrap(array, dtype if array.dtype == jax_dtype(dtype) else None)
        tensor._is_param = name in self._parameters  # What `isinstance(x, Parameter)` asks.
        tensor.cell.is_tracked = name in self._trainable
        return tensor

    def _scoped(self, module: torch.nn.Module, path: str) -> Callable[..., Any]:
        member, forward = Member(self._skeleton.kind, path), module.forward

        # Libraries inspect `forward`, so this is a method with the same signature.
        @functools.wraps(forward.__func__ if inspect.ismethod(forward) else _unbound(forward))
        def scoped(_: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._explaining(path):
                if not path:
                    return forward(*args, **kwargs)
                if not _jax.keeping_scopes.value:
                    return call_member(member, forward, args, kwargs)
                return call_with_sites(member, forward, args, kwargs)

        return types.MethodType(scoped, module)

    @contextlib.contextmanager
    def _explaining(self, path: str) -> Iterator[None]:
        try:
            yield
        except RefusedError as refusal:
            where = f"{path!r} of `{self.__name__}`" if path else f"`{self.__name__}`"
            error = UnsupportedError(f"Cannot run {where} in JAX, at {refusal.line}: {refusal}")
            raise error.with_traceback(refusal.__traceback__) from refusal.__cause__


def _lost_update(name: str, is_training: bool) -> RefusedError:
    cure = "Convert `module.eval()`, or use" if is_training else "Use"
    return RefusedError(
        f"it updates {name!r}, and that would be lost. {cure} `from_torch(module, updates=True)`, "
        "whose function returns `(result, new_weights)`."
    )


def _unbound(f: Callable[..., Any]) -> Callable[..., Any]:
    """A function with the signature that `f` would have as a method."""

    def method() -> None:
        pass

    first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
    with contextlib.suppress(TypeError, ValueError):  # Not every callable has a signature.
        rest = inspect.signature(f).parameters.values()
        vars(method)["__signature__"] = inspect.Signature([first, *rest])
    return method
