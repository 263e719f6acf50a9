"""For each parser, a function that forges some files and one that reads them from a folder.

A reader returns whether its input was accepted. Whatever it raises is a fault.
"""

import copy
import ctypes
import dis
import errno
import json
import math
import mmap
import random
import shutil
import struct
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import xxhash

import bitpress as bp
from bitpress import CorruptDataError
from bitpress._core.units import parse_bytes
from bitpress.cli.summary import as_text, summarise
from bitpress.files import sources
from bitpress.lossless.container import DTYPES
from bitpress.transfer import frames, messages
from tests.files import forge
from tests.files.forge import GOLDEN
from tests.fuzz import mutate, seeds
from tests.fuzz.mutate import edit_bytes, edit_json, edit_tensors, text, words
from tests.helpers import assert_same
from tests.lossless import spec
from tests.quant import spec as quant_spec
from tests.quant import test_lz4 as lz4_cases

CPU = torch.device("cpu")
INDEXES = range(16, 48), range(16, 288), range(288, 360)  # where streams have an index, or their code
SMALL = 1 << 22  # the most values to ask for, where sound input may stand for any number
_libc = ctypes.CDLL(None)


@contextmanager
def refusal(*errors):
    """Lets these errors pass if the library raised them itself, and so says why."""
    try:
        yield
    except errors as error:
        last = error.__traceback__
        while last.tb_next:
            last = last.tb_next
        meant = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
        if not (meant and last.tb_frame.f_globals["__name__"].startswith("bitpress.") and str(error)):
            raise


def fenced(data, alignment=1):
    """A copy that ends where a page begins that cannot be touched, so that an overrun is a crash."""
    padded = len(data) + -len(data) % alignment
    end = padded + -padded % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    assert not _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + end), mmap.PAGESIZE, 0)
    memory = memory[end - padded :][: len(data)]
    memory[:] = np.frombuffer(data, np.uint8)
    return memory


def forge_tensor(rng):
    level, dtype, shape, stream = rng.choice(seeds.streams())
    if rng.random() < 0.1:
        dtype = rng.choice(["bfloat16", "float16", "float32", rng.choice(sorted(DTYPES)).decode()])
    if rng.random() < 0.15:
        shape = [size % 2**64 for size in mutate.edit_shape(rng, shape)]
    if rng.random() < 0.85:
        stream = edit_bytes(rng, stream, *INDEXES)
    if rng.random() < 0.95:
        stream = struct.pack("<QQ", len(stream), spec.tag(level, dtype, math.prod(shape))) + stream[16:]
    blob = spec.wrap(1 + (level == "dense"), dtype, shape, stream)
    if rng.random() < 0.1:
        blob = rng.choice([spec.reseal, spec.reseal, bytes])(edit_bytes(rng, blob, range(8), range(64)))
    return {"blob": blob, "stream": stream, "call": json.dumps([level, dtype, shape, rng.choice([1, 1, 2])])}


def read_tensor(folder):
    blob, stream = (folder / "blob").read_bytes(), (folder / "stream").read_bytes()
    (level, name, shape, stride), results = json.loads((folder / "call").read_text()), []
    with refusal(CorruptDataError):
        compressed = bp.Compressed.from_bytes(fenced(blob))
        assert compressed.to_bytes() == blob
        results.append(bp.decompress(compressed))
    dtype, count = DTYPES[name.encode()], math.prod(shape)
    if math.prod(filter(None, shape)) < SMALL and count:  # these are the caller's own
        buffer = torch.from_numpy(fenced(stream, 16))
        out = torch.from_numpy(fenced(bytes(((count - 1) * stride + 1) * dtype.itemsize))).view(dtype)
        with refusal(CorruptDataError):
            bp.decompress_into(buffer, out[::stride], level)
        with refusal(CorruptDataError):
            compressed = bp.Compressed.from_buffer(buffer, shape, dtype, level)
            results.append(bp.decompress(compressed))
            again = bp.decompress(bp.Compressed.from_bytes(compressed.to_bytes()))
            assert _bytes_of(again) == _bytes_of(results[-1])
    return bool(results)


def _bytes_of(x):
    return ctypes.string_at(x.data_ptr(), x.nbytes)


def forge_archive(rng):
    front, index = forge.split(rng.choice(sorted(GOLDEN.glob("*.bp"))).read_bytes())
    found, kind = list(forge.pieces(index)), rng.random()
    stored = {piece[3]: front[at : at + piece[2]] for at, piece, _ in found}
    _, piece, part = rng.choice(found)
    if kind < 0.35:
        data = edit_bytes(rng, stored[piece[3]], range(16), *INDEXES)
        data += bytes(-len(data) % 16)
        piece[2:] = len(data), xxhash.xxh3_64_intdigest(data), rng.choice([None, piece[4]])
        stored[piece[3]] = data
    elif kind < 0.5 and "name" in part:
        part["dtype"] = rng.choice(list(mutate.DTYPES))
        part["shape"] = [8 * sum(piece[1] for piece in part["pieces"]) // mutate.DTYPES[part["dtype"]][1]]
        part["shape"] = rng.choice(
            [part["shape"], [*part["shape"], 1], mutate.edit_shape(rng, part["shape"])]
        )
        part["pieces"] = [] if 0 in part["shape"] else part["pieces"]
    if kind > 0.45:
        names = [*(file["name"] for file in index["files"]), "a/b.safetensors", "weights/x", "weights"]
        index = edit_json(rng, index, [*words("files/index.py"), *mutate.DTYPES, *names * 4, "\ud800"])
    with suppress(LookupError, TypeError, AttributeError):  # pieces follow their entries, if they can
        front = front[:16] + b"".join(stored[piece[3]] for _, piece, _ in forge.pieces(index))
    data = forge.join(front, text(rng, index))
    spots = range(16), range(len(data) - 24, len(data))
    return {"a.bp": edit_bytes(rng, data, *spots) if rng.random() < 0.03 else data}


def read_archive(folder):
    path, sound = folder / "a.bp", False
    with refusal(CorruptDataError):
        as_text(summary := summarise(path), True).encode()
        json.dumps(summary)
        with refusal(CorruptDataError):
            forge.verify(path)
            sound = True
        with tempfile.TemporaryDirectory() as scratch:
            with refusal(CorruptDataError):
                try:
                    forge.unpack(path, Path(scratch) / "target")
                    assert sound
                except OSError as error:
                    if error.errno != errno.ENAMETOOLONG:
                        raise
            assert {found.name for found in Path(scratch).iterdir()} <= {"target"}
        with refusal(ValueError), bp.open_file(path) as file:
            file.metadata()
            for name, x in bp.load_file(path).items():
                assert (x.shape, x.dtype) == (file.get_shape(name), file.get_dtype(name))
                assert not x.dim() or file.get_slice(name)[1:].shape == x[1:].shape
        with refusal(ValueError), bp.quant.read_checkpoint(path) as checkpoint:
            dict(checkpoint)
    return sound


PATTERNS = ["(", "a{99999999999}", "(" * 400 + ")" * 400, "(.*)*!", "(.|.)*!", ".*" * 20 + "!", "(?a)(?u)a"]
PATTERNS += [start + pattern for start in ("re:", "+:") for pattern in PATTERNS]


def forge_checkpoint(rng):
    (tensors, trees), kind, metadata = rng.choice(seeds.checkpoints()), rng.random(), {"format": "pt"}
    known = [*words("quant/dialects/*.py"), *PATTERNS]
    if kind < 0.45:
        tensors = edit_tensors(rng, tensors, [f"a.{word}" for word in known if word.isidentifier()])
    if 0.35 < kind < 0.75:
        place = rng.choice(list(trees))
        trees = trees | {place: edit_json(rng, trees[place], known + PATTERNS * 3)}
    files = {place: text(rng, tree) for place, tree in trees.items()}
    if "a.comfy_quant" in files:
        tensors = tensors | {"a.comfy_quant": mutate.of_bytes(files.pop("a.comfy_quant"))}
    if "_quantization_metadata" in files:
        metadata["_quantization_metadata"] = files.pop("_quantization_metadata").decode("latin-1")
    if rng.random() < 0.2:  # a pattern takes its time only on a long name
        tensors = {f"model.language_model.layers.11.mlp.experts.7.{name}": x for name, x in tensors.items()}
    if kind > 0.88:
        places = {name: f"model-0000{rng.choice('12')}-of-00002.safetensors" for name in tensors}
        for shard in sorted(set(places.values())):
            own = {name: x for name, x in tensors.items() if places[name] == shard or rng.random() < 0.05}
            files[shard] = mutate.as_safetensors(own, metadata)
        for stem in rng.sample(["model", "MODEL", "other"], rng.choice([0, 1, 1, 1, 1, 2])):
            listed = edit_json(
                rng, {"weight_map": places, "metadata": {}}, [*files, *tensors, "a.safetensors"]
            )
            files[f"{stem}.safetensors.index.json"] = text(rng, listed)
        if rng.random() < 0.9:
            return files
    known = [*words("files/safetensors_header.py"), *mutate.DTYPES, *tensors]
    edit = [lambda header: text(rng, edit_json(rng, header, known))] if 0.75 < kind < 0.86 else []
    data = mutate.as_safetensors(tensors, metadata, *edit)
    return files | {"model.safetensors": edit_bytes(rng, data, range(8), range(99)) if kind > 0.85 else data}


def read_checkpoint(folder):
    sound = False
    with refusal(ValueError), bp.quant.read_checkpoint(folder) as checkpoint:
        for name, x in checkpoint.items():
            assert x.shape == checkpoint.get_shape(name)
            if checkpoint.is_quantized(name) and (dense := x.dequantize()).numel() and x.shape[-1] % 64:
                quant_spec.assert_same_numbers(dense, quant_spec.expanded(x, torch.bfloat16))
        sound = True
    with refusal(ValueError), mock.patch.object(sources, "download", return_value=folder):
        source = sources.find("from/the-hub")
        if sum(file.status.st_size for file in source.files) % 7 == 0:  # packing takes longest
            with tempfile.TemporaryDirectory() as scratch:
                forge.pack(folder, archive := Path(scratch) / "a.bp")
                forge.unpack(archive, target := Path(scratch) / "target")
                assert forge.contents(target) == forge.contents(folder)
    return sound


def forge_lz4(rng):
    bits, blocks, counts = rng.choice([4, 8]), [], []
    for _ in range(rng.choice([1, 1, 3])):
        data = lz4_cases.some_bytes(rng.choice([0, 5, 13, 20, 60, 300, 1500]), rng)
        block = lz4_cases.compressed(data)
        ends = range(4), range(max(len(block) - 12, 0), len(block))
        blocks.append(edit_bytes(rng, block, *ends) if rng.random() < 0.6 else block)
        count = len(data) * 8 // bits
        counts.append(mutate.number(rng, count) if rng.random() < 0.1 else count)
    call = [[block.hex() for block in blocks], counts, bits, rng.choice([None, 5, 64])]
    return {"call": json.dumps(call)}


def read_lz4(folder):
    blocks, counts, bits, group = json.loads((folder / "call").read_text())
    blocks, results = [bytes.fromhex(block) for block in blocks], []
    scales = torch.ones(max(min(-(-sum(counts) // group), 9999), 0) if group else len(blocks))
    arguments, options = ([*map(fenced, blocks)], counts, scales, [1] * len(scales)), {"bits": bits}
    with refusal(ValueError, TypeError):
        results.append(bp.quant.dequantize_lz4(*arguments, group_size=group, **options))
    with refusal(ValueError, TypeError):
        resident = bp.quant.Lz4Tensor(*arguments, group_size=group, **options)
        out = torch.from_numpy(fenced(bytes(2 * sum(counts))).view(np.float16))
        results.append(resident.dequantize(out=out))
    if results:
        assert len(results) == 2
        pairs = zip(blocks, counts, strict=True)
        codes = [lz4_cases.codes_of(lz4_cases.expanded(b, -(-n * bits // 8)), n, bits) for b, n in pairs]
        for result in results:
            assert_same(result, (torch.cat(codes) - 1).half())
    return bool(results)


def forge_message(rng):
    (description, groups), kind = rng.choice(seeds.message_parts()), rng.random()
    out = description[3] if rng.random() < 0.3 else None
    if kind < 0.1 and description[3]:
        description = copy.deepcopy(description)
        tensor = rng.choice(description[3])
        tensor[1] = mutate.edit_shape(rng, tensor[1]) if kind > 0.002 else "<wide>"
    elif kind < 0.4:
        known = ["fast", "dense", "qint8", *map(bytes.decode, sorted(DTYPES))]
        description = edit_json(rng, description, known)
    groups = [[text(rng, description)], *map(list, groups)]
    if 0.35 < kind < 0.7:
        parts = rng.choice(groups)
        at = rng.randrange(len(parts))
        parts[at] = edit_bytes(rng, parts[at], range(16), *INDEXES)
    elif 0.7 < kind < 0.8:  # a frame or a part is lost, replaced or added
        listed = rng.choice([groups, rng.choice(groups)])
        others, at = rng.choices(listed, k=rng.randrange(3)), rng.randrange(len(listed))
        listed[at : at + 1] = others
    sent = [frame.numpy().tobytes() for frame in frames.seal(map(frame_of, groups or [[]]), CPU)]
    if kind > 0.8:
        at = rng.randrange(len(sent))
        data = edit_bytes(rng, sent[at], *[range(8, 72)] * 3)
        sent[at] = struct.pack("<Q", xxhash.xxh3_64_intdigest(data[8:])) + data[8:]
    return {"out": json.dumps(out)} | {str(number): frame for number, frame in enumerate(sent)}


def frame_of(parts):
    padded = (part + bytes(-len(part) % 128) for part in parts)
    memory = bytearray(frames.header_bytes(len(parts))) + b"".join(padded)
    return frames.Frame(torch.frombuffer(memory, dtype=torch.uint8), [*map(len, parts)])


def read_message(folder):
    out = json.loads((folder / "out").read_text())
    out = out and [torch.empty(shape, dtype=getattr(torch, dtype)) for dtype, shape in out]
    reader, number = messages.Reader(out, CPU), 0
    with refusal(ValueError if out is not None else CorruptDataError):
        while size := reader.size_of(number):  # as a link does
            data = (folder / str(number)).read_bytes() if (folder / str(number)).exists() else b""
            frame = torch.from_numpy(fenced(data[:size].ljust(min(size, SMALL), b"\0")))
            reader.take(frame, reader.open(frame))
            number += 1
        reader.finish()
        return reader.result() is not None
    return False


_LOADABLE = ["BOOL", "U8", "I8", "I16", "I32", "I64", "F8_E4M3", "F8_E5M2", "F16", "BF16", "F32", "F64"]


def forge_weight(rng):
    _, layout, tensors = seeds.small_weights()[number := rng.randrange(len(seeds.small_weights()))]
    known, kind = words("nn/state.py", "quant/format.py", "quant/tensor.py"), rng.random()
    known = [*known, *map(bytes.decode, sorted(DTYPES)[::3]), "bfloat16", "float16", "float32"]
    if kind < 0.55:
        names = [f"weight.{part}_0_0" for part in (*bp.quant.tensor.PARTS, "order", "fixed", "runs")]
        tensors, layout = edit_tensors(rng, tensors, names, _LOADABLE), copy.deepcopy(layout)
        piece = layout["matrices"][0][0]
        if kind < 0.4:  # the layout follows
            piece["parts"] = [name[7:-4] for name in tensors if name.endswith("_0_0")]
        if kind < 0.2 and (codes := tensors.get("weight.codes_0_0")) and len(codes[1]) == 2:
            piece["shape"] = layout["shape"] = [*map(min, codes[1], piece["shape"])]
    if kind > 0.45:
        layout = edit_json(rng, layout, known)
    tensors = tensors | {"weight": mutate.of_bytes(text(rng, layout))}
    return {"state.safetensors": mutate.as_safetensors(tensors), "like": str(number)}


def read_weight(folder):
    module = seeds.holding(copy.deepcopy(seeds.small_weights()[int((folder / "like").read_text())][0]))
    with refusal(CorruptDataError):
        try:
            module.load_state_dict(safetensors.torch.load_file(folder / "state.safetensors"))
        except RuntimeError as error:  # torch's way to refuse
            if "loading state_dict" not in str(error):
                raise
            return False
        weight = module.weight[0] if module.weight.dim() == 3 else module.weight
        assert module.weight.clone().shape == module.weight.shape
        torch.nn.functional.linear(torch.ones(weight.shape[1], dtype=weight.dtype), weight)
        torch.nn.functional.embedding(torch.tensor([len(weight) - 1]), weight)
        module.load_state_dict(module.state_dict())
        return True
    return False


def forge_cache(rng):
    length, shape = rng.choice([0, 1, 23, 24, 50, 300]), [rng.choice([1, 2]), 2, 0, 8]
    table, tensors = [[0, length, 24], [1, length, 0]], {}
    for number, held in enumerate([min(length, 23), length] if length else []):
        for part in ("keys", "values"):
            shape = [*shape[:2], held, rng.choice([8, 8, 8, 4])]
            tensors[f"layers.{number}.{part}"] = "BF16", shape, rng.randbytes(2 * math.prod(shape))
    if edits_table := rng.random() < 0.35:
        row, column = rng.choice(table), rng.choice([0, 1, 1, 2])
        row[column] = rng.choice([1, 1, -1]) * mutate.number(rng, row[column])
    tensors["layers"] = "I64", [2, 3], struct.pack("<6Q", *(n % 2**64 for row in table for n in row))
    if rng.random() < 0.05:  # keys and values that fit each other
        shape = [rng.choice([n, n, 0, 1 << 30 if k < 1 else 9]) for k, n in enumerate(shape)]
        tensors |= {f"layers.1.{part}": ("BF16", shape, b"") for part in ("keys", "values") if 0 in shape}
    elif not edits_table or rng.random() < 0.3:
        tensors = edit_tensors(rng, tensors, [*tensors, "layers.2.keys"])
    return {"cache.safetensors": mutate.as_safetensors(tensors)}


def read_cache(folder):
    from bitpress.hf import CompressedCache

    forge.pack(folder / "cache.safetensors", folder / "cache.bp")
    try:
        with refusal(ValueError):
            loaded = CompressedCache.load(folder / "cache.bp", forge.cache_config())
            for number, layer in enumerate(loaded.layers):
                assert layer.get_seq_length() >= 0
                if layer.get_seq_length():
                    new = [x.new_empty((*x.shape[:2], 1, x.shape[3])) for x in layer.states()]
                    assert loaded.update(*new, number)[0].shape[2] == min(
                        layer.get_seq_length(), layer.sliding_window or math.inf
                    )
            return True
        return False
    finally:
        (folder / "cache.bp").unlink()


def forge_fragment(rng):
    """And a number of bytes as text, which is too little for a target of its own."""
    blob = rng.choice(sorted(GOLDEN.glob("*.fragment"))).read_bytes()
    body = edit_bytes(rng, blob[16:], range(8, 28), range(8, 100))
    if rng.random() < 0.4:  # fields that agree with each other
        shape = [size % 2**32 for size in mutate.edit_shape(rng, mutate.edit_shape(rng, [3, 2, 2]))]
        rows, columns = (shape[0], math.prod(shape[1:]) % 2**32) if shape[1:] else (1, sum(shape))
        rank = rng.randrange(3) if rows + columns < 9999 else 0
        odd = rng.choices([0, 1, 1, 5e-324, 1.7e308, -1, math.nan], k=3)
        fields = 0, odd[0], rng.randrange(2), 2, len(shape), *odd[1:], *shape, rows, columns, rank
        body = struct.pack(f"<Qd3I2d{len(shape) + 3}I", *fields)
        body += rng.randbytes(4 * rank * (1 + rows + columns))
    blob = blob[:8] + struct.pack("<Q", xxhash.xxh3_64_intdigest(body)) + body
    pieces = ["0", "1", "15", "9" * 20, "9" * 5000, ".", " ", "-", "e9", *"_\n\u0663\u0130\ud800"]
    size = "".join(rng.choices(pieces, k=rng.randrange(4))) + rng.choice(["", "B", "kb", " MiB", "TB ", "x"])
    size = rng.choice([size, size, size.replace(" ", " " * 50_000), rng.choice(mutate.ODD + mutate.HUGE)])
    blob = edit_bytes(rng, blob, range(16)) if rng.random() < 0.05 else blob
    return {"fragment": blob, "size": json.dumps(size)}


def read_fragment(folder):
    with refusal(ValueError, TypeError):
        assert parse_bytes(json.loads((folder / "size").read_text()), "size") >= 0
    blob = (folder / "fragment").read_bytes()
    with refusal(CorruptDataError):
        fragment = bp.quant.Fragment.from_bytes(blob)
        assert fragment.to_bytes() == blob
        assert 0 <= bp.quant.fragments_error([fragment]) <= 1
        if math.prod(fragment.origin.shape) < SMALL:
            assert bp.quant.decode_fragments([fragment]).shape == fragment.origin.shape
        return True
    return False


TARGETS = {
    "tensor": (forge_tensor, read_tensor),
    "archive": (forge_archive, read_archive),
    "checkpoint": (forge_checkpoint, read_checkpoint),
    "lz4": (forge_lz4, read_lz4),
    "message": (forge_message, read_message),
    "weight": (forge_weight, read_weight),
    "cache": (forge_cache, read_cache),
    "fragment": (forge_fragment, read_fragment),
}


def attempt(name, seed, folder):
    """The input is on disk before it is read, so that it outlasts a crash."""
    forge_files, read = TARGETS[name]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for file, data in forge_files(random.Random(seed)).items():
        (folder / file).write_bytes(data.encode() if isinstance(data, str) else data)
    return read(folder)
