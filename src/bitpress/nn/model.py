"""Finds the weights of a model that can be small, and makes them so."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

import torch

from bitpress._core.checks import check_tensor, facts, float_kind
from bitpress.nn import state
from bitpress.nn.pieces import check_format
from bitpress.nn.weight import SmallWeight, Traits
from bitpress.quant.convert.layers import ROUTER

M = TypeVar("M", bound=torch.nn.Module)


class Target(NamedTuple):
    places: list[tuple[str, torch.nn.Module, str]]  # of a weight and its ties: full name, module, name
    traits: Traits

    @property
    def name(self) -> str:
        return self.places[0][0]

    @property
    def weight(self) -> torch.Tensor:
        _, module, name = self.places[0]
        return module.get_parameter(name)

    def replace(self, weight: SmallWeight) -> None:
        parameter = torch.nn.Parameter(weight, requires_grad=False)
        for _, module, name in self.places:
            setattr(module, name, parameter)


def compress_model(
    model: M, format: str = "lossless", *, keep_lossless: Iterable[str] = (), bit_identical: bool = False
) -> M:
    """Compresses the weights of linear layers, embeddings and stacked experts, in place and one at a time.

    `format` is "lossless" or one of `quantize`'s. Routers, and layers whose names match a glob of
    `keep_lossless`, are never quantized. With `bit_identical`, each call expands its weight and runs torch's
    own operator, so that sums are in the dense model's order. A weight that cannot be compressed raises
    before any has changed.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    targets = find_targets(model, format, keep_lossless, bit_identical)
    for target in targets:
        _check(target)
    for target in targets:
        weight, traits = target.weight, target.traits
        if isinstance(weight, SmallWeight) and weight._satisfies(traits.format):
            weight.traits = weight.traits._replace(bit_identical=bit_identical)
        else:
            target.replace(
                state.compressed(weight.clone() if isinstance(weight, SmallWeight) else weight, traits)
            )
    adapt_transformers(model, targets)
    return model


def _check(target: Target) -> None:
    name, weight = target.name, target.weight.detach()
    if not isinstance(weight, SmallWeight):
        if type(target.weight) is not torch.nn.Parameter:
            raise TypeError(f"{name} is a {type(target.weight).__name__}, which cannot be compressed")
        check_tensor(weight, name)
        float_kind(weight.dtype, name)
    elif weight._satisfies(target.traits.format):
        return
    if target.traits.format != "lossless" and not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"{name} holds NaN or infinite values, which cannot be quantized")


def _is_turned(module: torch.nn.Module, name: str, weight: torch.Tensor) -> bool | None:
    """Whether a weight has a row for each input, not each output. None if it is not one to compress."""
    kind = type(module).__name__
    if weight.dim() == 3 and kind.endswith("Experts"):
        return getattr(module, "is_transposed", kind.startswith("Llama4"))
    if weight.dim() != 2 or name != "weight":
        return None
    if isinstance(module, torch.nn.Embedding):
        return False if module.max_norm is None else None  # with it, a lookup edits the weight
    return False if isinstance(module, torch.nn.Linear) else True if kind == "Conv1D" else None


def find_targets(
    model: torch.nn.Module, format: str, keep_lossless: Iterable[str], bit_identical: bool
) -> list[Target]:
    check_format(format)
    patterns = [keep_lossless] if isinstance(keep_lossless, str) else list(keep_lossless)
    tied, layers = defaultdict(list), list(model.named_modules(remove_duplicate=False))
    for pattern in patterns:
        if not any(fnmatchcase(layer, pattern) for layer, _ in layers):
            raise ValueError(f"keep_lossless has {pattern!r}, which matches the name of no layer")
    for layer, module in layers:
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            plain = type(weight) is torch.nn.Parameter and weight.layout is torch.strided
            key = (weight.data_ptr(), facts(weight)) if plain and weight.data_ptr() else id(weight)
            tied[key].append((f"{layer}.{name}".lstrip("."), module, name))
    adapters = {
        layer
        for _, module in layers
        for name in getattr(type(module), "adapter_layer_names", ())  # peft's, which are to be trained
        if isinstance(held := getattr(module, name, None), torch.nn.Module)
        for layer in held.modules()
    }
    targets = []
    for places in tied.values():
        first, owner, own_name = places[0]
        weight = owner.get_parameter(own_name)
        if isinstance(weight, torch.nn.parameter.UninitializedParameter):
            raise ValueError(f"{first} has no values yet; call the model once first")
        turned = [t for _, module, name in places if (t := _is_turned(module, name, weight)) is not None]
        owners = {
            full.rsplit(".", depth)[0] for full, _, _ in places for depth in range(1, full.count(".") + 1)
        }
        spared = any(fnmatchcase(owner, pattern) for owner in owners for pattern in patterns) or any(
            ROUTER.fullmatch(full.rpartition(".")[0]) for full, _, _ in places
        )
        if turned and weight.numel() and not any(module in adapters for _, module, _ in places):
            frozen = weight.traits.was_frozen if isinstance(weight, SmallWeight) else not weight.requires_grad
            by_columns, own = weight.stride(-1) != 1, "lossless" if spared else format
            traits = Traits(own, weight.dim() == 3, turned[0], bit_identical, frozen, by_columns)
            targets.append(Target(places, traits))
    return targets


def adapt_transformers(model: torch.nn.Module, targets: list[Target]) -> None:
    for part in model.modules():
        if hasattr(type(part), "save_pretrained"):
            vars(part)["_weight_conversions"] = []  # or saving would cut small weights as if they were dense
    for target in targets:
        experts = vars(target.places[0][1])
        if target.traits.stacked and hasattr(experts.get("config"), "_experts_implementation"):
            experts["config"] = experts.setdefault("_dense_config", experts["config"])
            if not target.traits.bit_identical:  # the other implementations would expand all for each token
                experts["config"] = copy.copy(experts["config"])
                experts["config"]._experts_implementation_internal = "eager"
