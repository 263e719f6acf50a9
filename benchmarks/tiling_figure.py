"""Draws docs/tiling.jpg: a real decoder's picture from diffusers' tiles and from `fit`, with their errors."""

from pathlib import Path

import diffusers
import torch
from matplotlib import cbook
from matplotlib.figure import Figure
from matplotlib.image import imread

from bitpress import tiling

SIZE, BUDGET = 512, "420MiB"


@torch.no_grad()
def decodes():
    """The uncut picture and the two others, in levels of 0 to 255."""
    vae = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    photo = torch.tensor(imread(cbook.get_sample_data("grace_hopper.jpg"))[:SIZE, :SIZE])
    latent = vae.encode(photo.permute(2, 0, 1)[None] / 127.5 - 1).latent_dist.mean
    uncut, ours = vae.decode(latent).sample, tiling.fit(vae.decode, BUDGET)(latent).sample
    vae.enable_tiling()
    return [(x[0].permute(1, 2, 0) + 1) * 127.5 for x in (uncut, vae.decode(latent).sample, ours)]


if __name__ == "__main__":
    uncut, *others = decodes()
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    axes = figure.subplots(1, 4)
    for (left, right), name, picture in zip(
        axes.reshape(2, 2), ["diffusers' tiles", "tiling.fit"], others, strict=True
    ):
        error = (picture - uncut).abs()
        left.imshow(picture.clamp(0, 255).byte())
        shown = right.imshow(error.amax(2), vmin=0, vmax=32, cmap="magma")
        left.set_title(f"{name}: {20 * (255 / error.square().mean().sqrt()).log10():.0f} dB")
        right.set_title(f"its error: up to {error.max():.3g} of 255")
        left.axis("off"), right.axis("off")
    figure.colorbar(shown, ax=axes, shrink=0.8)
    figure.savefig(Path(__file__).parent.parent / "docs/tiling.jpg", dpi=110, pil_kwargs={"quality": 88})
