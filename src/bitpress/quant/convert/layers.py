"""Chooses the matrices to quantize: those of linear layers, but for routers and the output head."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bitpress.quant.dialects.compressed_tensors import EXPERTS

ROUTER = re.compile(r"(.*\.)?(gate|router|shared_expert_gate|router\.\w+)")
_SENSITIVE = re.compile(rf"(.*\.)?lm_head|{ROUTER.pattern}")
_LOOKS_LINEAR = re.compile(r"(?!(.*\.)?(\w*emb\w*|wte|wpe|shared|head|output|\w*norm\w*|\w*_bias)$).*")


class Choice(NamedTuple):
    linear: dict[str, str]  # the checkpoint's name of each layer to quantize, and the model's
    modules: list[str]  # all linear layers, as the model names them
    experts: list[str]  # those of `linear` that transformers stacks while loading
    needs_dense: bool  # the model's code fails on a layer that stays packed until its first use


def choose(layers: list[str], config: dict[str, Any]) -> Choice:
    """`layers` are those with a matrix for a weight. Names decide only if transformers lacks the model."""
    layers = [layer for layer in layers if not _SENSITIVE.fullmatch(layer)]
    model = _empty_model(config) if config.get("model_type") else None
    if model is None:
        return Choice(
            {layer: layer for layer in layers if _LOOKS_LINEAR.fullmatch(layer)}, ["lm_head"], [], False
        )

    from transformers import conversion_mapping, pytorch_utils
    from transformers import core_model_loading as loading
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    classes = {type(module).__name__ for module in model.modules()}
    for kind in classes & MODULES_TO_PATCH_FOR_QUANTIZATION.keys():
        if "compressed-tensors" in MODULES_TO_PATCH_FOR_QUANTIZATION[kind]["quantization_methods"]:
            raise ValueError(
                f"this model cannot be quantized: transformers would discard the weights of its {kind}"
            )

    # A checkpoint's names may be older than the model's, whose experts are stacked while loading.
    transforms, state = conversion_mapping.get_model_conversion_mapping(model), model.state_dict()
    rules = [
        [t for t in transforms if isinstance(t, kind)]
        for kind in (loading.WeightRenaming, loading.WeightConverter)
    ]
    kinds = torch.nn.Linear, pytorch_utils.Conv1D
    modules = {name: module for name, module in model.named_modules() if isinstance(module, kinds)}
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    wide = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    linear, experts = {}, []
    for layer in layers:
        weight, converted = loading.rename_source_key(
            f"{layer}.weight", *rules, model.base_model_prefix, state
        )
        name = weight.removesuffix(".weight")
        spared = weight in tied or _SENSITIVE.fullmatch(name) or any(part in name.split(".") for part in wide)
        if converted and not re.match(EXPERTS, layer):
            continue  # transformers splits or joins it, which it cannot do to packed weights
        if converted:
            linear[layer] = layer
            experts.append(layer)
        elif not spared and modules.get(name) not in (None, model.get_output_embeddings()):
            linear[layer] = name
    chosen = [modules[name] for name in {*linear.values()} & {*modules}]
    return Choice(linear, list(modules), experts, _needs_dense(model, chosen))


def _needs_dense(model: Any, chosen: list[Any]) -> bool:
    for module in chosen:
        del module.weight
    try:
        model.initialize_weights()
    except AttributeError:
        return True
    return any(type(module) is not torch.nn.Linear for module in chosen)


def model_class(config: dict[str, Any]) -> tuple[Any, Any] | None:
    """The class and the configuration of a model, if transformers itself has its code."""
    try:
        import transformers
    except ModuleNotFoundError:
        raise ValueError(
            "finding a model's linear layers needs transformers: pip install transformers"
        ) from None
    if str(config.get("model_type")) not in transformers.CONFIG_MAPPING:
        return None
    with _building(), tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(config))
        # Only from a file does it decode its own infinities.
        settings = transformers.CONFIG_MAPPING[config["model_type"]].from_json_file(path)
        kinds = [getattr(transformers, name, None) for name in settings.architectures or ()]
        for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
            found = mapping.get(type(settings), None)
            kinds += found if isinstance(found, tuple) else [found]
        known = [
            kind
            for kind in kinds
            if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        ]
    return (known[0], settings) if known else None


def _empty_model(config: dict[str, Any]) -> Any:
    found = model_class(config)
    with _building(), torch.device("meta"):
        return found and found[0](found[1])


@contextmanager
def _building() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model's constructor may raise anything
        raise ValueError(f"transformers cannot build the model of config.json: {error}") from None
