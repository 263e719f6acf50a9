"""Which of a model's other files go with its converted weights."""

from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from bitpress.files import sources
from bitpress.files.folders import DiskFile, File
from bitpress.files.model import STEMS, ModelFiles
from bitpress.quant.dialects import detect

_WEIGHTS = ["*.safetensors", "*.bp", *sources.OTHER_WEIGHTS]
_OUTDATED = [
    *(f"{stem}*.safetensors" for stem in STEMS),
    *("pytorch_model*.bin", "*.index.json", "*.index.*.json", "config.json", *detect.SIDE_FILES),
    *("quantization_config.json", "quant_config.json", "recipe.yaml"),
]


def _fits(name: str, patterns: list[str]) -> bool:
    return any(fnmatch(name.lower(), pattern) for pattern in patterns)


def is_outdated(name: str) -> bool:
    """Whether a file of this name at a folder's top would be taken for the model, or describe it."""
    return "/" not in name and _fits(name, _OUTDATED)


def sort_out(files: ModelFiles, target: Path) -> tuple[dict[str, File], list[str]]:
    """The files to copy, and the names of large weight files, which most likely hold the model again."""
    if files.is_one_file:
        return {}, []
    kept, left_out, goal, large = {}, [], target.resolve(), max(files.size // 4, 1 << 20)
    for name, file in (files.files | files.below()).items():
        hidden = any(part.startswith(".") for part in PurePosixPath(name).parts)
        inside = isinstance(file, DiskFile) and file.path.parent.resolve().is_relative_to(goal)
        if hidden or inside or name in files.shards or is_outdated(name):
            continue
        if _fits(name, _WEIGHTS) and file.status[0] > large:
            left_out.append(name)
        else:
            kept[name] = file
    return kept, sorted(left_out)
