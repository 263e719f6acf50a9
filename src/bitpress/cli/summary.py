"""`bitpress info`: what an archive holds, from its index alone."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bitpress.cli.console import printable, size_text
from bitpress.files.index import VERSION, Part, open_index


def _sizes(size: int, stored: int) -> dict[str, Any]:
    return {"bytes": size, "stored_bytes": stored, "ratio": round(size / stored, 4) if stored else None}


def _totals(parts: Iterable[Part]) -> dict[str, Any]:
    pieces = [piece for part in parts for piece in part.pieces]
    return _sizes(sum(piece.size for piece in pieces), sum(piece.stored for piece in pieces))


def summarise(path: Path) -> dict[str, Any]:
    file, index = open_index(path)
    with file:
        stored = file.seek(0, 2)
    by_dtype: dict[str, list[Part]] = {}
    files: list[dict[str, Any]] = []
    tensors = []
    for member in index.members:
        if member.copy_of is not None:
            original = files[member.copy_of]
            files.append({"name": member.name, **_sizes(original["bytes"], 0), "copy_of": original["name"]})
            continue
        files.append({"name": member.name, **_totals(member.parts), "metadata": member.metadata})
        for part in member.parts:
            if part.tensor:
                by_dtype.setdefault(part.tensor.dtype, []).append(part)
                tensors.append({**part.tensor._asdict(), "file": member.name, **_totals([part])})
    return {
        "version": VERSION,
        **_sizes(sum(entry["bytes"] for entry in files), stored),
        "dtypes": [
            {"name": dtype, "tensors": len(parts), **_totals(parts)}
            for dtype, parts in sorted(by_dtype.items())
        ],
        "files": files,
        "tensors": tensors,
    }


def as_text(summary: dict[str, Any], with_tensors: bool) -> str:
    def line(label: str, entry: dict[str, Any]) -> str:
        ratio = f"{entry['ratio']:.3f}" if entry["ratio"] else "-"
        plain, stored = size_text(entry["bytes"]), size_text(entry["stored_bytes"])
        return f"{plain:>9} {stored:>9} {ratio:>8}  {printable(label)}"

    sections = [
        [line(entry["name"], entry) for entry in summary["files"]],
        [
            line(f"{entry['name']}, {entry['tensors']:,} tensor{'s' * (entry['tensors'] > 1)}", entry)
            for entry in summary["dtypes"]
        ],
        [
            line(f"{t['name']}  {t['dtype']} {list(t['shape'])}", t)
            for t in summary["tensors"]
            if with_tensors
        ],
        [line("total", summary)],
    ]
    return f"{'plain':>9} {'stored':>9} {'ratio':>8}\n" + "\n\n".join(
        "\n".join(lines) for lines in sections if lines
    )
