"""Finds what `pack` is to pack: a file, a folder, or a model on the Hugging Face Hub."""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from bitpress.files import safetensors_header as st
from bitpress.files.index import MAGIC, MAX_DEPTH, check_counts
from bitpress.files.json_objects import parse_object, weight_map

# Hub repositories often hold the same weights again in these formats.
OTHER_WEIGHTS = ["*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl", "*.h5", "*.msgpack", "*.ot"]
OTHER_WEIGHTS += ["*.onnx", "*.onnx_data", "*.gguf", "*.tflite"]


class SourceFile(NamedTuple):
    name: str
    path: Path
    status: os.stat_result
    spans: list[st.Span]
    metadata: dict[str, str] | None
    copy_of: int | None  # an earlier file that this one is a link to


class Source(NamedTuple):
    files: list[SourceFile]
    folders: dict[str, int] | None  # each subfolder's mode; None for a single file
    note: str = ""


def find(source: str) -> Source:
    path = Path(source)
    if not os.path.lexists(source):
        return _from_hub(source)
    if path.is_dir():
        return _scan_folder(path, lambda _: True)
    return Source(_read_headers([(path.name, path, _status(path), True)]), None)


def _from_hub(name: str) -> Source:
    folder = download(name, ignore_patterns=OTHER_WEIGHTS)
    # A subfolder that has a config but no safetensors needs its pickles.
    bare = [path.parent for path in folder.rglob("config.json") if not any(path.parent.glob("*.safetensors"))]
    needed = [f"{path.relative_to(folder).as_posix()}/*pytorch_model*.bin" for path in bare if path != folder]
    # Not by the first one's commit, which some releases of the client cannot fetch from their cache alone.
    if needed and download(name, allow_patterns=needed) != folder:
        return _from_hub(name)  # its main branch has just moved

    def wanted(file: str) -> bool:
        return any(fnmatch(file, p) for p in needed) or not any(fnmatch(file, p) for p in OTHER_WEIGHTS)

    # Offline, the hub's client hands over whatever an interrupted download has left.
    for shard_list in folder.rglob("*.safetensors.index*.json"):
        what = f"{name}: {shard_list.name}"
        for shard in set(weight_map(parse_object(shard_list.read_bytes(), what), what).values()):
            if not os.path.exists(shard_list.parent / shard):  # noqa: PTH110  Path raises for long names
                raise ValueError(f"the download of {name} lacks {shard}, which {shard_list.name} names")
    note = (
        "Leaving out any weights in other formats (.bin, .onnx, ...); to keep them, pack a downloaded folder."
    )
    return _scan_folder(folder, wanted)._replace(note=note)


def download(name: str, **choice: object) -> Path:
    looks_local = not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or st.is_named_so(name)
    if looks_local or ("/" in name and Path(name).parent.exists()):
        raise FileNotFoundError(errno.ENOENT, "no such file or folder", name)
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, **choice))
    except Exception as error:  # the hub's client passes on the errors of several libraries
        reason = " ".join(str(error).split())[:200]
        raise ValueError(
            f"{name!r} is no file or folder here, and the hub did not supply it: {reason}"
        ) from None


def _status(path: Path) -> os.stat_result:
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "is a broken symbolic link", str(path))
    status = path.stat()
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise ValueError(f"{path} is a device, pipe or socket, which cannot be packed")
    return status


def walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[tuple[str, Path, os.stat_result]]:
    real = folder.resolve()
    if any(parent.is_relative_to(real) for parent in above):
        raise ValueError(f"{folder} is a symbolic link to a folder that contains it")
    if len(above) >= MAX_DEPTH:
        raise ValueError(f"{folder} is more than {MAX_DEPTH} levels deep")
    for path in sorted(folder.iterdir()):
        yield prefix + path.name, path, _status(path)
        if path.is_dir():
            yield from walk(path, f"{prefix}{path.name}/", (*above, real))


def _scan_folder(folder: Path, wanted: Callable[[str], bool]) -> Source:
    files, folders = [], {}
    for name, path, status in walk(folder, "", ()):
        if stat.S_ISDIR(status.st_mode):
            folders[name] = status.st_mode & 0o777
        elif wanted(name):
            files.append((name, path, status, st.is_named_so(name)))
        check_counts(len(files) + len(folders), 0)
    if not any(has_tensors for *_, has_tensors in files):
        raise ValueError(f"{folder} holds no .safetensors file; bitpress never opens pickled checkpoints")
    # Of several names for one file, as in a Hugging Face cache, the one that shows its tensors comes first.
    return Source(_read_headers(sorted(files, key=lambda file: not file[3])), folders)


def _read_headers(found: list[tuple[str, Path, os.stat_result, bool]]) -> list[SourceFile]:
    files: list[SourceFile] = []
    first_names: dict[Path, int] = {}
    tensors = 0
    for name, path, status, has_tensors in found:
        first = first_names.setdefault(path.resolve(), len(files))
        if first < len(files):
            files.append(SourceFile(name, path, status, [], None, first))
            continue
        whole = [st.Span(None, 0, status.st_size)] if status.st_size else []
        spans, metadata = _read_header(path) if has_tensors else (whole, None)
        tensors += sum(span.tensor is not None for span in spans)
        check_counts(0, tensors)
        files.append(SourceFile(name, path, status, spans, metadata, None))
    return files


def _read_header(path: Path) -> tuple[list[st.Span], dict[str, str] | None]:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            raise ValueError(f"{path} is packed already")
        file.seek(0)
        return st.read(file)
