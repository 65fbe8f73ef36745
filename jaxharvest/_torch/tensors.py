"""A `torch.Tensor` whose values are a JAX array.

It has the dtype and the strides that PyTorch's own tensor would have, so PyTorch makes the same
choices between a view and a copy. JAX arrays never change, so a write puts a new array in the
tensor's `TensorValues`, and in the cells of the tensors that it is a view of.
"""

import collections
import dataclasses
import functools
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import torch

from .. import _jax
from .._base import UnsupportedError, caller
from .._frameworks import folders
from .._host import note
from .arrays import RefusedError, to_numpy, to_torch, torch_dtype

NEEDS_VALUE = (
    "Python needs the value of a tensor, as in `if x > 0` or `x.item()`, or a shape depends on it, "
    "as in `x[mask]`, and that value is traced. Write it with `torch.where`, or call `apply` "
    "outside `jax.jit` and `jh.tap`."
)


class TensorLayout(NamedTuple):
    """All that PyTorch knows of a tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, x: torch.Tensor) -> "TensorLayout":
        return cls(tuple(x.shape), x.stride(), x.storage_offset(), x.dtype)

    def on_meta(self) -> torch.Tensor:
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        storage = torch.empty(self.offset + max(last + 1, 0), dtype=self.dtype, device="meta")
        return storage.as_strided(self.shape, self.strides, self.offset)


class Lens(NamedTuple):
    """How a view follows from its parent: `get(parent)`, and `put(parent, view)` for a write."""

    get: Callable[[Any], Any]
    put: Callable[[Any, Any], Any]


SAME = Lens(lambda parent: parent, lambda _, view: view)


@dataclasses.dataclass(eq=False)
class Fork:
    """Where a plant would put a new tensor in the place of a view of all of another.

    Without a plant, a write on one side of it shows on the other. With one, it must not. A traced
    program cannot do both, so `tie` is called if the other side is then read.

    Attributes:
        written: The sides that were written to: True for the view's, and False for the original's.
    """

    tie: Callable[[], None]
    written: set[bool] = dataclasses.field(default_factory=set)


class TensorValues:
    """The current values of a tensor.

    Args:
        array: The values, or the refusal to raise if anything reads them.
        constant: The same as an ordinary tensor, if they follow from shapes and literals alone.
            Python may read those even while JAX traces.

    Attributes:
        root: The cell of the tensor that owns the memory.
        writes: How many writes to that memory `array` reflects.
        limit: For indices, a bound that they are known to be below.
        forks: For a root, all the forks of its memory.
        behind: The forks between this cell and its root.
        concrete: For a fork, the original's array, if Python may read that.
        varies: For a root, whether its values follow from the call's arguments or its key.
        is_tracked: Whether autograd would record it, since it follows from a parameter.
        is_scratch: Whether all of it was overwritten before anything read it.
    """

    def __init__(
        self,
        array: Any,
        constant: Any = None,
        parent: "TensorValues | None" = None,
        lens: Lens = SAME,
    ) -> None:
        self._array, self._constant, self._parent, self._lens = array, constant, parent, lens
        self._root: TensorValues | None = (
            parent and parent.root
        )  # None, since a cycle would hold memory.
        self.writes: int = parent.root.writes if parent else 0
        self.was_read, self.limit = False, math.inf
        self.forks: list[Fork] = []
        self.behind: frozenset[Fork] = parent.behind if parent else frozenset()
        self.concrete: Any = None
        self.varies = self.is_tracked = self.is_scratch = False

    @property
    def root(self) -> "TensorValues":
        return self._root or self

    @property
    def constant(self) -> Any:
        return self._constant if self.writes == self.root.writes else None

    def read(self) -> Any:
        for fork in self.root.forks:
            if (fork not in self.behind) in fork.written:
                fork.tie()
        return self._current()

    def _current(self) -> Any:
        if self._parent and self.writes != self.root.writes:
            self._array = self._lens.get(self._parent._current())
            self._constant, self.concrete, self.writes = None, None, self.root.writes
        if isinstance(self._array, Exception):
            raise self._array
        self.was_read = True
        return self._array

    def write(self, array: Any, constant: Any = None) -> None:
        self.mark_written()
        updates, cell = [(self, array)], self
        while cell._parent:  # A stream that each layer adds to in place has very many parents.
            array, cell = cell._lens.put(cell._parent._current(), array), cell._parent
            updates.append((cell, array))
        writes = self.root.writes + 1
        for cell, array in updates:
            cell._array, cell.writes, cell.limit = array, writes, math.inf
            cell._constant = cell.concrete = None
        self._constant = constant

    def follow(self, operands: list["TensorValues"], is_differentiable: bool) -> None:
        """Records that its values were computed from these."""
        self.root.varies |= any(x.root.varies for x in operands)
        if is_differentiable and torch.is_grad_enabled():
            self.is_tracked |= any(x.is_tracked for x in operands)

    def forbid_derivative(self, message: str) -> None:
        """The new equation is differentiated even if only earlier uses of the array matter."""
        self._array = without_derivative(message, self.read())

    def mark_written(self) -> None:
        for fork in self.root.forks:
            fork.written.add(fork in self.behind)


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def without_derivative(message: str, x: Any) -> Any:
    return x


@without_derivative.defjvp
def _(message: str, primals: Any, tangents: Any) -> Any:
    raise UnsupportedError(message)


class Tensor(torch.Tensor):
    """What a module computes with under `from_torch`. `dispatch.py` runs its operations.

    Attributes:
        twins: It and its forks, if it has any. In PyTorch they would be one object.
    """

    cell: TensorValues
    twins: list["weakref.ref[Tensor]"] | None = None

    @staticmethod
    def __new__(cls: Any, cell: TensorValues, layout: TensorLayout) -> Any:
        shape, strides, offset, dtype = layout
        self = cls._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device="cpu")
        self.cell = cell
        return self

    def __init__(self, cell: TensorValues, layout: TensorLayout) -> None:
        pass

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        at = caller(folders())
        raise UnsupportedError(
            f"`{op.name()}` got a tensor that was kept from a call of `from_torch`'s function, as "
            f"a PyTorch hook may do. Read such values with `jh.reap`. (Called at {at}.)"
        )

    def jax(self) -> Any:
        """Hugging Face looks for this method, and skips its checks of values if they are traced."""
        return self.cell.read()

    def numpy(self, *, force: bool = False) -> Any:
        return to_numpy(for_python(self))

    def tolist(self) -> Any:
        return self.numpy().tolist()

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, other: Any) -> None:
        if (other.shape, other.dtype) != (self.shape, self.dtype):
            raise RefusedError("it sets `.data` to another shape or dtype. Make a new tensor.")
        self.copy_(other)

    @property
    def requires_grad(self) -> bool:
        """What autograd would say, if no argument required a gradient."""
        asker = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if asker in ("torch", "transformers"):  # They ask only to choose between equal kernels.
            return False
        is_parameter = getattr(self, "_is_param", False)
        if self.is_floating_point() and not (self.cell.is_tracked or is_parameter):
            self.cell.forbid_derivative(
                f"Cannot differentiate a tensor whose `requires_grad` the module reads, at "
                f"{caller(folders())}. It was told False, and may have skipped a step that the "
                "gradient needs. Leave that test out."
            )
        return self.cell.is_tracked

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.cell.is_tracked = value

    def requires_grad_(self, requires_grad: bool = True) -> "Tensor":
        self.cell.is_tracked = requires_grad
        return self

    def retain_grad(self) -> None:
        """Only a backward pass of PyTorch's would fill `grad`."""

    def register_hook(self, hook: Any) -> Any:
        self.cell.forbid_derivative(
            f"Cannot differentiate a tensor that has a hook from `register_hook`, at "
            f"{caller(folders())}, since JAX does not run it. Read gradients with `jh.reap_grads`, "
            "or change them in the `backward` of a `torch.autograd.Function`."
        )
        return torch.utils.hooks.RemovableHandle(collections.OrderedDict())

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    def __repr__(self) -> str:
        return f"tensor({self.jax()!r})"


def wrap(array: Any, dtype: torch.dtype | None = None, constant: Any = None) -> Tensor:
    """A new, contiguous tensor."""
    if any(map(jax.export.is_symbolic_dim, array.shape)):
        raise RefusedError(
            f"it gets an array of the symbolic shape {array.shape}, and PyTorch needs each size. "
            "Give it fixed sizes. For any size of batch, `jax.vmap` a call on one example."
        )
    strides = torch._prims_common.make_contiguous_strides_for(array.shape)
    layout = TensorLayout(array.shape, strides, 0, dtype or torch_dtype(array.dtype))
    return Tensor(TensorValues(array, constant), layout)


def varying(tensor: Tensor) -> Tensor:
    """Marks a tensor that holds an argument of the call."""
    tensor.cell.varies = True
    return tensor


def forked(tensor: Tensor, array: Any, tie: Callable[[], None]) -> Tensor:
    """A view of all of `tensor`, whose reads go to `array`, which has the same values."""
    cell = TensorValues(array, tensor.cell.constant, tensor.cell)
    cell.root.forks.append(fork := Fork(tie))
    cell.behind, cell.concrete = cell.behind | {fork}, _concrete(tensor)
    cell.is_tracked = tensor.cell.is_tracked
    view = Tensor(cell, TensorLayout.of(tensor))
    tensor.twins = tensor.twins or [weakref.ref(tensor)]
    tensor.twins.append(weakref.ref(view))
    view.__dict__ = {**vars(tensor), "cell": cell}
    return view


def _concrete(tensor: Tensor) -> Any:
    array = tensor.jax()
    return tensor.cell.concrete if isinstance(array, jax.core.Tracer) else array


def known(tensor: Tensor) -> torch.Tensor | None:
    """Its values as an ordinary tensor, unless they depend on something traced."""
    if tensor.cell.constant is not None:
        return tensor.cell.constant
    return None if (array := _concrete(tensor)) is None else to_torch(array, tensor.dtype)


def for_python(tensor: Tensor) -> torch.Tensor:
    """Its values, for Python to go on with. `tap` is told, since no plant can change those."""
    if (values := known(tensor)) is None:
        raise RefusedError(NEEDS_VALUE)
    if _jax.keeping_scopes.value:
        note("folded", tensor.jax())
    return values
