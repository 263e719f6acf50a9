"""The `bitpress` command. Commands import torch only when they run."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import bitpress
from bitpress.cli.console import one_line_errors, printable, progress, size_text

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

app = typer.Typer(
    no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
)


class Level(StrEnum):
    dense = "dense"
    fast = "fast"


class Target(StrEnum):
    bf16 = "bf16"
    fp16 = "fp16"
    nvfp4 = "nvfp4"
    mxfp4 = "mxfp4"
    fp8 = "fp8"
    int8 = "int8"
    int4 = "int4"


ArchivePath = Annotated[Path, typer.Argument(help="An archive.", readable=False)]
Force = Annotated[bool, typer.Option("--force", help="Replace files of the same names. Other files stay.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"bitpress {bitpress.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Keep model tensors small on the GPU, the wire and disk."""


@app.command()
def demo(
    model: Annotated[str, typer.Option(help="A causal language model: hub name or folder.")] = DEMO_MODEL,
) -> None:
    """Compress a model's KV cache, restore it, and compare bits and next tokens."""
    try:
        from bitpress.cli.demo import run
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        raise SystemExit("error: the demo needs transformers: pip install transformers") from None
    run(model)


@app.command()
def pack(
    src: Annotated[str, typer.Argument(help="A .safetensors file, a model folder, or a hub model's name.")],
    dst: Annotated[Path, typer.Argument(help="The archive to write, such as model.bp.", readable=False)],
    level: Annotated[Level, typer.Option(help="dense is smaller; fast is faster on a CPU.")] = Level.dense,
    force: Force = False,
) -> None:
    """Compress a checkpoint into one archive, without loss."""
    from bitpress.files import atomic, index, sources

    with one_line_errors():
        index.check_name(dst)
        atomic.check_file_target(dst, force)
        source = sources.find(src)
        if source.note:
            print(printable(source.note), file=sys.stderr)
        from bitpress.files import writer

        with progress("packing", sum(span.size for file in source.files for span in file.spans)) as advance:
            writer.pack(source, dst, level.value, force, advance)
        plain, stored = sum(file.status.st_size for file in source.files), dst.stat().st_size
        sizes = f"{size_text(plain)} packed to {size_text(stored)}"
        print(f"{printable(str(dst))}: {sizes}, ratio {plain / stored:.3f}")


@app.command()
def unpack(
    src: ArchivePath,
    dst: Annotated[str, typer.Argument(help="The file or folder to restore.")],
    force: Force = False,
) -> None:
    """Restore what was packed, byte for byte."""
    from bitpress.files import restore
    from bitpress.files.archive import Archive

    with one_line_errors(), (archive := Archive(src)).file:
        total, target = sum(archive.index.sizes()), Path(dst)
        if dst.endswith("/") and archive.index.folders is None:
            target.mkdir(exist_ok=True)
        with progress("unpacking", total) as advance:
            written = restore.unpack(archive, target, force, advance)
        print(f"{printable(str(written))}: {size_text(total)} restored")


@app.command()
def verify(path: ArchivePath) -> None:
    """Decode an archive and compare every checksum, writing nothing."""
    from bitpress.files import restore
    from bitpress.files.archive import Archive

    with one_line_errors(), (archive := Archive(path)).file:
        with progress("verifying", sum(member.size for member in archive.index.originals())) as advance:
            restore.verify(archive, advance)
        print(f"{printable(str(path))}: intact")


@app.command()
def info(
    path: ArchivePath,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
) -> None:
    """Show an archive's files and dtypes, with sizes and ratios."""
    from bitpress.cli.summary import as_text, summarise

    with one_line_errors():
        summary = summarise(path)
        print(json.dumps(summary) if as_json else as_text(summary, tensors))


@app.command()
def convert(
    src: Annotated[
        str, typer.Argument(help="A model folder, .safetensors file, archive, or hub model's name.")
    ],
    dst: Annotated[
        Path,
        typer.Argument(
            help="The folder to write; for bf16 or fp16 also a .safetensors file.", readable=False
        ),
    ],
    to: Annotated[Target, typer.Option(help="Quantized formats are written as compressed-tensors.")],
    subfolder: Annotated[str | None, typer.Option(help="The part of SRC to convert.")] = None,
    tensors: Annotated[bool, typer.Option("--tensors", help="Report the error of every tensor.")] = False,
    force: Force = False,
) -> None:
    """Expand or quantize a checkpoint, and report the error that this introduces."""
    from bitpress.cli import conversion

    with one_line_errors():
        conversion.run(src, dst, to.value, subfolder, force, tensors)
