"""Small changes to bytes, to JSON and to sets of tensors."""

import ast
import copy
import json
import math
import re
from functools import cache
from pathlib import Path

import safetensors
import safetensors.torch

import bitpress
from bitpress.files.safetensors_header import DTYPES

SIZES = [0, 0, 1, 1, 2, 3, 7, 8, 16, 31, 64, 65, 128, 255, 2048, 4096]
HUGE = [(1 << bits) - less for bits in (16, 22, 30, 31, 32, 40, 57, 63, 64) for less in (0, 1)]
ODD = [None, True, False, -1, 0.5, 4.0, math.nan, math.inf, 10**400, [], [[]], [0], [0, 1], {}, {"a": 1}]
ODD += ["", ".", "../out", "a/b", "a\0", "\ud800", "\udc80", "x" * 300, "<deep>", "<long>", "<wide>"]
# What would slow every copy of a tree down is put into its text.
LARGE = {
    b'"<long>"': b"9" * 5000,
    b'"<wide>"': b"[" + b"1," * 50_000 + b"300000]",
}


@cache
def words(*patterns):
    """The short strings in some of the library's files: all keys and values that a parser knows."""
    paths = [path for pattern in patterns for path in Path(bitpress.__file__).parent.glob(pattern)]
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    found = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return sorted(word for word in found if re.fullmatch(r"\w[\w:.-]*", word))


def some(rng):
    """How many changes to make."""
    return range(rng.choice([1, 1, 1, 1, 2, 2, 3, 6]))


def number(rng, old):
    near = [old + 1, old - 1, old + 16, old - 16, 2 * old, old // 2]
    return rng.choice(rng.choice([near, near, SIZES, SIZES, HUGE]))


def edit_bytes(rng, data, *spots):
    """`spots` are ranges in which most changes fall."""
    data = bytearray(data)
    for _ in some(rng):
        at = rng.choice(rng.choice([*spots, range(len(data) + 1)]))
        width, length, kind = rng.choice([1, 2, 4, 8]), rng.choice(SIZES), rng.randrange(10)
        field = slice(at - at % width, at - at % width + width)
        old = int.from_bytes(data[field], "little")
        if kind < 7:
            new = old ^ 1 << rng.randrange(8 * width) if kind < 4 else number(rng, old)
            data[field] = (new % 256**width).to_bytes(width, "little")[: len(data[field])]
        elif kind < 9:
            run = rng.choice([bytes(length), b"\xff" * length, rng.randbytes(length), data[:length]])
            data[at : at + len(run) * (rng.random() < 0.8)] = run
        else:
            del data[at : rng.choice([None, at + length])]
    return bytes(data)


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


def edit_json(rng, tree, known):
    """A changed copy. `known` are values to try, and those that are strings are tried as keys too."""
    root = [json.loads(json.dumps(tree))]
    for _ in some(rng):
        places = list(_places(root))
        (node, key), (other, other_key) = rng.choice(places), rng.choice(places)
        old, kind = node[key], rng.randrange(10)
        new = copy.deepcopy(rng.choice([rng.choice(ODD), rng.choice(known), other[other_key]]))
        if kind < 5 and type(old) is int:
            node[key] = number(rng, old)
        elif kind < 4 and isinstance(old, str):
            node[key] = copy.deepcopy(rng.choice(known))
        elif kind < 5 and isinstance(old, dict):
            old[str(rng.choice(known))] = rng.choice([new, True, rng.choice(SIZES)])
        elif kind < 5 and isinstance(old, list):
            old.insert(rng.randint(0, len(old)), copy.deepcopy(rng.choice(old)) if old and kind else new)
        elif kind == 5 and node is not root:
            del node[key]
        elif kind == 6 and isinstance(node, dict):
            node[str(new)] = node.pop(key)
        else:
            node[key] = new
    return root[0]


def text(rng, tree):
    data = json.dumps(tree).encode()
    if b'"<' in data:
        opening, closing = rng.choice([(b"[", b"]"), (b'{"a_config":', b"}")])
        depth = rng.choice([300, 600, rng.randrange(900, 1000), 20_000])
        for mark, large in {b'"<deep>"': opening * depth + b"{}" + closing * depth, **LARGE}.items():
            data = data.replace(mark, large)
    return edit_bytes(rng, data) if rng.random() < 0.02 else data


def unpacked(tensors):
    """As the functions below take tensors: each is safetensors' dtype, a shape and bytes."""
    data = safetensors.torch.save({name: x.contiguous().clone() for name, x in tensors.items()})
    return {
        name: (x["dtype"], x["shape"], bytes(x["data"])) for name, x in sorted(safetensors.deserialize(data))
    }


def of_bytes(data):
    return "U8", [len(data)], data


def edit_shape(rng, shape):
    at, size = rng.randint(0, len(shape)), rng.choice(SIZES)
    front, back = list(shape[:at]), list(shape[at:])
    return rng.choice(
        [
            [*front, number(rng, back[0]) if back else size, *back[1:]],
            [*front, rng.choice([0, 1, 2]), *back],
            [*front, *back[1:]],
            [*back, *front],
            [math.prod(shape)],
            [*front, *[1] * rng.choice([30, 70]), *back],
            rng.choices([0, rng.choice(HUGE)], k=len(shape)),
        ]
    )


def edit_tensors(rng, tensors, names, dtypes=tuple(DTYPES)):
    """A changed copy, in which each tensor still has the bytes that its shape needs."""
    tensors = dict(tensors)

    def put(name, dtype, shape, data):
        bits = math.prod(shape) * DTYPES[dtype][1]
        span = math.prod(filter(None, shape))
        if min(shape, default=0) >= 0 and bits < 1 << 22 and bits % 8 == 0 and span < 1 << 59:
            tensors[name] = (
                dtype,
                shape,
                ((data or b"\1") * (bits // 8 // max(len(data), 1) + 1))[: bits // 8],
            )

    for _ in some(rng):
        name = rng.choice(list(tensors))
        (dtype, shape, data), kind = tensors[name], rng.randrange(8)
        if kind == 0 and len(tensors) > 1:
            del tensors[name]
        elif kind == 1:
            put(name, rng.choice(dtypes), shape, data)
        elif kind == 2:
            put(name, dtype, edit_shape(rng, shape), data)
        elif kind == 3:
            put(rng.choice(names), rng.choice([dtype, rng.choice(dtypes)]), shape[rng.randrange(3) :], data)
        elif kind < 6:  # alike in all tensors, so that they still fit each other
            axis, stack = rng.choice([-1, -2]), [rng.choice([0, 1, 2, *HUGE[2:8]])] * rng.choice([0, 0, 1])
            factor = rng.choice([0, 0, 0.5, 1, 2, 1 << 24])
            for other, (dtype, shape, data) in list(tensors.items()):
                if len(shape) > 1:
                    shape = [int(n * factor) if k - len(shape) == axis else n for k, n in enumerate(shape)]
                    put(other, dtype, stack + shape, data)
        else:
            put(name, dtype, shape, edit_bytes(rng, data, range(64)))
    return tensors


def as_safetensors(tensors, metadata=None, write=lambda header: json.dumps(header).encode()):
    header, at = {"__metadata__": metadata} if metadata else {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [at, at := at + len(data)]}
    written = write(header)
    return len(written).to_bytes(8, "little") + written + b"".join(data for *_, data in tensors.values())
