"""The `bitpress` command. Commands import torch only when they run."""

from typing import Annotated

import typer

import bitpress

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

app = typer.Typer(
    no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
)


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
        raise SystemExit("error: the demo needs transformers: pip install 'bitpress[transformers]'") from None
    run(model)
