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
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from bitpress._core.checks import check_tensor, usable_device
from bitpress._core.memory import CPU
from bitpress.tiling.graph import Node, Ref, Source, Spec, in_order
from bitpress.tiling.nodes.attention import Attention
from bitpress.tiling.nodes.calls import Arguments, Call, Write, refs_in
from bitpress.tiling.nodes.gather import channels_last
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
    effects: list[str]  # of a call besides its result, which a cut one would not have


class _Place:
    def __init__(self, number: int) -> None:
        self.number = number

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        return memo[_RESULTS][self.number]


class _Memory:
    """That a tensor and its views share. Its node changes with each in-place operator."""

    def __init__(self, node: Node, tracer: "_Tracer") -> None:
        self.node, self.tracer = node, tracer
        self.nbytes = 0 if isinstance(node, Source) else node.spec.nbytes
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
        self.effects: list[str] = []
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
        if isinstance(x, torch.device):
            return self.device if x.type == "meta" else usable_device(x)
        if type(x) is _Traced or not isinstance(x, torch.Tensor):
            return [*map(self._traced, x)] if isinstance(x, list | tuple) else x
        if id(x) not in self.constants:
            self.constants[id(x)] = self.source(x)
        return self.constants[id(x)]

    def _off_meta(self, x: Any) -> Any:
        return self._traced(x) if isinstance(x, torch.device) or getattr(x, "is_meta", False) else x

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
        if op is aten.detach_.default:
            return args[0]
        if (
            op is aten.as_strided.default
            and given["storage_offset"] is not None
            and isinstance(tensors[0].memory.node, Source)
        ):
            self.effects.append("addresses the memory around a tensor that it was given")
        if op is aten.stack.default:
            with self:
                return torch.cat([x.unsqueeze(given["dim"]) for x in args[0]], given["dim"])
        if op.overloadpacket in _BY_DEVICE:
            placed = {key: self._off_meta(x) for key, x in kwargs.items()}
            return self._decompose(op, [*map(self._off_meta, args)], placed)
        try:
            described: Any = tuple((key, type(x), _describe(x)) for key, x in given.items())
            results = results_of(op, described, torch.get_default_dtype())
        except (RuntimeError, NotImplementedError) as error:
            if _READS_VALUES.isdisjoint(op.tags) and "meta" not in str(error).lower():
                raise
            raise RuntimeError(f"{op} needs the values of a tensor, which a plan cannot know") from error
        if torch.Tag.inplace_view in op.tags:
            return _reshape_in_place(op, args, results)
        if name in ("batch_norm", "instance_norm") and _updates(given):
            self.effects.append("updates its buffers, as it does until eval() is called")
        if written:
            if type(results) is Shape and results.shape != tuple(
                getattr(given[written[0]], "shape", results.shape)
            ):
                raise RuntimeError(f"{op} would resize its output, which cannot be planned")
            return self._write(op, given, written)
        several = type(results) is list
        each = results if several else [results]
        if all(type(x) is not Shape or x.viewed is not None for x in each):
            views = [_Traced(tensors[x.viewed or 0].memory, x) if type(x) is Shape else x for x in each]
            return _like(op, views) if several else views[0]
        if name not in RULES and op._can_decompose():
            return self._decompose(op, args, kwargs)
        devices = [x.device for x in tensors if x.is_cuda] or [x.device for x in tensors] or [CPU]
        device, arguments = torch.device(given.get("device") or devices[0]), _as_refs(given)
        if not several:
            results = _as_on_device(name, results, tensors, device)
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
        if isinstance(base, Source):
            what = "its own tensor (is it in eval mode?)" if base.is_constant else "an argument"
            self.effects.append(f"changes {what} in place")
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


def _as_on_device(name: str, result: Shape, tensors: list[_Traced], device: torch.device) -> Shape:
    """The meta device forgets that these keep the channels last."""
    convolves = "conv" in name and name in RULES
    deciding = (
        tensors[:2] if convolves else tensors[:1] if name == "group_norm" and device.type == "cpu" else []
    )
    if any(x.dim() in (4, 5) and x.stride(1) < x.stride(-1) and x.shape[1] > 1 for x in deciding):
        return result._replace(strides=channels_last(result.shape))
    return result


def _reshape_in_place(op: Any, args: Sequence[Any], layout: Shape) -> _Traced:
    x: _Traced = args[0]
    if type(x) is not _Traced or "resize" in op.__name__ or "set" in op.__name__:
        raise RuntimeError(f"{op} changes a tensor's size or memory, which cannot be planned")
    with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)  # so that it changes the sizes alone
        op(*args)
    x.layout_of = layout._replace(viewed=None)
    return x


def _updates(given: Arguments) -> bool:
    return bool(given.get("training") or given.get("use_input_stats")) and given["running_mean"] is not None


def _like(op: Any, results: list[Any]) -> Any:
    return tuple(results) if len(op._schema.returns) > 1 else results


def _describe(x: Any) -> Any:
    return x.layout_of if type(x) is _Traced else tuple(map(_describe, x)) if type(x) is list else x


def _as_refs(given: Arguments) -> Arguments:
    def convert(x: Any) -> Any:
        if type(x) is _Traced:
            return Ref(x.memory.node, *x.layout_of[:3])
        return [*map(convert, x)] if type(x) is list else x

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


def is_tracing() -> bool:
    return any(isinstance(mode, _Tracer) for mode in _get_current_dispatch_mode_stack())


def _counters(modules: Sequence[torch.nn.Module]) -> dict[tuple[int, str], Any]:
    return {(id(m), name): x for m in modules for name, x in vars(m).items() if type(x) in (int, float)}


@contextmanager
def _without_fused_layers() -> Iterator[None]:
    """torch's fast path for transformer layers is one operator, with all the scores inside."""
    was_on = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_on)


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
        counters = _counters(modules)
        with tracer, _without_fused_layers():
            returned = function(*args, **kwargs)
        if any(counters.get(k, x) != x for k, x in _counters(modules).items()):
            tracer.effects.append("changes a number among its attributes")
        after, tree_after = pytree.tree_flatten((args, kwargs))
        if tree_after != tree or any(a is not b for a, b in zip(traced, after, strict=True)):
            tracer.effects.append(
                "changes a list or dict among its arguments; fit the function that calls it"
            )
        shared: dict[int, Any] = {
            id(x): x for m in modules for x in (m, *m._parameters.values(), *m._buffers.values())
        }
        template = Template(copy.deepcopy(returned, shared | {_TRACED: results}), shared)
        del traced, args, kwargs, returned, after

        def keeps_activations() -> bool:
            return any(not memory.node.is_constant for memory in tracer.memories)

        if keeps_activations() and (gc.collect(), keeps_activations())[1]:
            tracer.effects.append("or a hook keeps tensors from a call")
    peak = tracer.peak
    if any(isinstance(module, torch.nn.MultiheadAttention) for module in modules):
        peak += max((node.scores_bytes() for node in tracer.nodes if isinstance(node, Attention)), default=0)
    return Trace(in_order(results, tracer.nodes), results, template, peak, tracer.effects)
