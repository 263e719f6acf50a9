"""Runs a function on tensors that have a shape and a device but no data, and records its operators."""

import copy
import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from bitpress._core.checks import check_tensor
from bitpress.tiling.graph import Node, Ref, Source, Spec, in_order
from bitpress.tiling.nodes.calls import Arguments, Call, Write, refs_in
from bitpress.tiling.recognise import RULES, recognise
from bitpress.tiling.shapes import Shape, results_of, schema_of

aten = torch.ops.aten
_BY_DEVICE = (aten.to, aten.type_as)  # whether these copy cannot be seen on the meta device
_TRACED, _RESULTS = -1, -2  # keys in the memo of `deepcopy`, whose own are ids
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Template(NamedTuple):
    """What a function returned, in objects of any kind, with a place for each traced tensor."""

    value: Any
    shared: dict[Any, Any]  # by id, what is not to be copied

    def fill(self, results: Sequence[torch.Tensor]) -> Any:
        return copy.deepcopy(self.value, self.shared | {_RESULTS: results})


class Trace(NamedTuple):
    nodes: list[Node]
    results: list[Ref]
    template: Template
    untouched_peak: int


class _Place:
    def __init__(self, number: int) -> None:
        self.number = number

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        return memo[_RESULTS][self.number]


class _Memory:
    """That a tensor and its views share. Its node changes with each in-place operator."""

    def __init__(self, node: Node, tracer: "_Tracer") -> None:
        self.node, self.tracer, self.nbytes = (
            node,
            tracer,
            0 if isinstance(node, Source) else node.spec.nbytes,
        )
        tracer.held += self.nbytes

    def __del__(self) -> None:
        self.tracer.held -= self.nbytes


class _Traced(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    memory: _Memory
    layout_of: Shape

    @staticmethod
    def __new__(cls: Any, memory: _Memory, layout: Shape) -> Any:
        shape, strides, offset, dtype, _ = layout
        self = torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=memory.node.spec.device
        )
        self.memory, self.layout_of = memory, Shape(shape, strides, offset, dtype)
        return self

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError("this tensor is left over from bitpress.tiling's dry run, and has no values")

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        if _TRACED not in memo:
            return self.clone()
        memo[_TRACED].append(Ref(self.memory.node, *self.layout_of[:3]))
        return _Place(len(memo[_TRACED]) - 1)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"traced tensor({tuple(self.shape)}, {self.dtype})"


class _Tracer(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.held, self.peak = device, 0, 0  # the device stands in for "meta"
        self.nodes: list[Node] = []
        self.constants: dict[int, _Traced] = {}
        self.memories: weakref.WeakSet[_Memory] = weakref.WeakSet()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would take longer to import than a plan to make

    def source(self, x: torch.Tensor, number: int | None = None) -> _Traced:
        if not x.is_meta:
            check_tensor(x, "each tensor that the module is given or uses")
        spec = Spec(tuple(x.shape), x.stride(), x.dtype, self.device if x.is_meta else x.device)
        self.nodes.append(Source(spec, x if number is None else number))
        return self._new(self.nodes[-1])

    def _new(self, node: Node) -> _Traced:
        self.memories.add(memory := _Memory(node, self))
        traced: _Traced = _Traced(memory, Shape(*node.spec[:2], 0, node.spec.dtype))
        return traced

    def _traced(self, x: Any) -> Any:
        if type(x) is _Traced or not isinstance(x, torch.Tensor):
            return [*map(self._traced, x)] if isinstance(x, list | tuple) else x
        if id(x) not in self.constants:
            self.constants[id(x)] = self.source(x)
        return self.constants[id(x)]

    def __torch_dispatch__(self, op: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        names, defaults, written = schema_of(op)
        given = {
            name: self._traced(x)
            for name, x in (dict(zip(names, args, strict=False)) | (kwargs or {})).items()
        }
        given |= {name: x for name, x in defaults.items() if name not in given}
        tensors = [
            x
            for value in given.values()
            for x in (value if type(value) is list else [value])
            if type(x) is _Traced
        ]
        name = op.overloadpacket.__name__
        unbatched = "conv" in name and name in RULES and tensors[0].dim() < tensors[1].dim()
        if unbatched:
            with self:
                return op(args[0].unsqueeze(0), *args[1:], **kwargs).squeeze(0)
        if op is aten.stack.default:
            with self:
                return torch.cat([x.unsqueeze(given["dim"]) for x in args[0]], given["dim"])
        if op.overloadpacket in _BY_DEVICE:
            return self._decompose(op, args, kwargs)
        try:
            described: Any = tuple((key, type(x), _describe(x)) for key, x in given.items())
            results = results_of(op, described, torch.get_default_dtype())
        except (RuntimeError, NotImplementedError) as error:
            if _READS_VALUES.isdisjoint(op.tags) and "meta" not in str(error).lower():
                raise
            raise RuntimeError(f"{op} needs the values of a tensor, which a plan cannot know") from error
        if torch.Tag.inplace_view in op.tags or (name in ("batch_norm", "instance_norm") and _updates(given)):
            raise RuntimeError(
                f"{op} changes a tensor's shape or the module's buffers; call eval() on the module"
            )
        if written:
            return self._write(op, given, written)
        several = type(results) is list
        if all(type(x) is not Shape or x.viewed is not None for x in (results if several else [results])):
            views = [
                _Traced(tensors[x.viewed or 0].memory, x) if type(x) is Shape else x
                for x in (results if several else [results])
            ]
            return _like(op, views) if several else views[0]
        if name not in RULES and op._can_decompose():
            return self._decompose(op, args, kwargs)
        devices = [
            given.get("device"),
            *(x.device for x in tensors if x.is_cuda),
            *(x.device for x in tensors),
            "cpu",
        ]
        device, arguments = torch.device(next(filter(None, devices))), _as_refs(given)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if not several:
            return self._record(
                recognise(op, arguments, Spec(results.shape, results.strides, results.dtype, device))
            )
        specs = [Spec(*x[:2], x.dtype, device) if type(x) is Shape else None for x in results]
        total = sum(spec.nbytes for spec in specs if spec)
        picks = [
            self._record([Call(op, arguments, spec, i, total - spec.nbytes)]) if spec else results[i]
            for i, spec in enumerate(specs)
        ]
        return _like(op, picks)

    def _decompose(self, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        with self:
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    def _record(self, nodes: Sequence[Node]) -> _Traced:
        self.nodes.extend(nodes)
        result = self._new(nodes[-1])
        self.peak = max(self.peak, self.held + nodes[-1].untouched_scratch())
        return result

    def _write(self, op: Any, given: Arguments, written: Sequence[str]) -> Any:
        """Records an in-place operator as one that makes a new tensor."""
        target = given.get(written[0])
        if len(written) > 1 or type(target) is not _Traced:
            raise RuntimeError(f"{op} writes to several tensors at once, which cannot be planned")
        base, arguments = target.memory.node, _as_refs(given)
        if isinstance(base, Source) and base.is_constant:
            raise RuntimeError(f"{op} changes a tensor that the module holds; only inference can be planned")
        name = op.overloadpacket.__name__.removesuffix("_")
        pure = getattr(getattr(aten, name, None), op._overloadname, None) if op.namespace == "aten" else None
        alike = written[0] == "self" and arguments["self"].is_plain and not isinstance(base, Source)
        alike &= all(ref.node.spec.dtype == base.spec.dtype for ref in refs_in(arguments))
        if alike and pure is not None and schema_of(pure)[0] == schema_of(op)[0] and not schema_of(pure)[2]:
            self.nodes.extend(recognise(pure, arguments, base.spec))
        else:
            self.nodes.append(Write(op, arguments, written[0]))
        target.memory.node = self.nodes[-1]
        return target


def _updates(given: Arguments) -> bool:
    return bool(given.get("training") or given.get("use_input_stats")) and given["running_mean"] is not None


def _like(op: Any, results: list[Any]) -> Any:
    return tuple(results) if len(op._schema.returns) > 1 else results


def _describe(x: Any) -> Any:
    return x.layout_of if type(x) is _Traced else tuple(map(_describe, x)) if type(x) is list else x


def _as_refs(given: Arguments) -> Arguments:
    def convert(x: Any) -> Any:
        return (
            Ref(x.memory.node, *x.layout_of[:3])
            if type(x) is _Traced
            else [*map(convert, x)]
            if type(x) is list
            else x
        )

    return {name: convert(x) for name, x in given.items()}


@contextmanager
def _state_restored(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Puts back attributes, and the lists and dicts among them, so that no traced tensor stays behind."""
    holders = [
        x
        for module in modules
        for x in (vars(module), *vars(module).values())
        if type(x) in (dict, OrderedDict, list)
    ]
    saved = [(holder, holder.copy() if holder else None) for holder in holders]
    try:
        yield
    finally:
        for holder, content in saved:
            if isinstance(holder, list):
                holder[:] = content or []
            elif holder or content:
                for key in holder.keys() - (content or {}).keys():
                    del holder[key]
                holder.update(content or {})


def trace(
    function: Callable[..., Any],
    modules: Sequence[torch.nn.Module],
    leaves: Sequence[Any],
    tree: Any,
    device: torch.device,
) -> Trace:
    """`leaves` and `tree` are the flattened positional and named arguments."""
    tracer, results = _Tracer(device), list[Ref]()
    # Below autograd, operators such as attention arrive before torch has taken them apart.
    with _state_restored(modules), torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
        traced = [tracer.source(x, i) if isinstance(x, torch.Tensor) else x for i, x in enumerate(leaves)]
        args, kwargs = pytree.tree_unflatten(traced, tree)
        with tracer:
            returned = function(*args, **kwargs)
        after, tree_after = pytree.tree_flatten((args, kwargs))
        if tree_after != tree or any(a is not b for a, b in zip(traced, after, strict=True)):
            raise RuntimeError(
                "the module changes a list or dict among its arguments; fit the function that calls it"
            )
        shared: dict[int, Any] = {
            id(x): x for m in modules for x in (m, *m._parameters.values(), *m._buffers.values())
        }
        template = Template(copy.deepcopy(returned, shared | {_TRACED: results}), shared)
        del traced, args, kwargs, returned, after

        def keeps_activations() -> bool:
            return any(not memory.node.is_constant for memory in tracer.memories)

        if keeps_activations() and (gc.collect(), keeps_activations())[1]:
            raise RuntimeError(
                "the module or a hook keeps tensors from a call, which a planned call would not update"
            )
    return Trace(in_order(results, tracer.nodes), results, template, tracer.peak)
