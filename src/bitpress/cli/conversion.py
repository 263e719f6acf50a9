"""The `convert` command's work and report."""

from pathlib import Path

from bitpress.cli.console import printable, progress, size_text
from bitpress.quant.checkpoint import read_checkpoint
from bitpress.quant.convert.output import Conversion
from bitpress.quant.convert.tensors import Error

_SHOWN = 3


def run(source: str, path: Path, target: str, subfolder: str | None, replace: bool, every: bool) -> None:
    with read_checkpoint(source, subfolder=subfolder) as checkpoint:
        conversion = Conversion(checkpoint, target, path, replace)
        before = sum(conversion.files.files[shard].status[0] for shard in conversion.files.shards)
        with progress("converting", conversion.size) as advance:
            conversion.write(advance)
    plan, total = conversion.plan, Error()
    sizes = (
        f"{size_text(before)} ({checkpoint.dialect or 'plain'}) to {size_text(conversion.size)} ({target})"
    )
    lines = [f"{path}: {sizes}"]
    if plan.quantized:
        lines.append(f"{plan.quantized} of {len(plan.steps)} tensors quantized; the others are dense")
    lines += plan.notes
    for error in conversion.errors.values():
        total.add(error)
    lines.append(f"error over the {len(conversion.errors)} tensors that changed format: {_text(total)}")
    worst = sorted(conversion.errors.items(), key=lambda item: -item[1].relative)
    lines += [
        f"  {name}: {_text(error)}"
        for name, error in (worst if every else worst[:_SHOWN])
        if every or error.squared
    ]
    print(*map(printable, lines), sep="\n")


def _text(error: Error) -> str:
    return f"{100 * error.relative:.3g}% RMS, at most {error.largest:.3g}"
