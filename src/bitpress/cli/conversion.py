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
        before = conversion.files.size
        with progress("converting", conversion.size) as advance:
            conversion.write(advance)
    plan, total = conversion.plan, Error()
    sizes = (
        f"{size_text(before)} ({checkpoint.dialect or 'plain'}) to {size_text(conversion.size)} ({target})"
    )
    lines = [f"{path}: {sizes}"]
    lines += plan.notes
    lines += [f"not copied, as it seems to hold the weights again: {name}" for name in conversion.left_out]
    for error in conversion.errors.values():
        total.add(error)
    lines.append(f"error over the {len(conversion.errors)} tensors that changed format: {_text(total)}")
    if total.not_finite:
        first = next(name for name, error in conversion.errors.items() if error.not_finite)
        lines.append(
            f"warning: {total.not_finite:,} values of the source are NaN or infinite, first in {first}"
        )
    worst = sorted(conversion.errors.items(), key=lambda item: -item[1].relative)
    lines += [
        f"  {name}: {_text(error)}"
        for name, error in (worst if every else worst[:_SHOWN])
        if every or error.squared
    ]
    print(*map(printable, lines), sep="\n")


def _text(error: Error) -> str:
    return f"{100 * error.relative:.3g}% RMS, at most {error.largest:.3g}"
