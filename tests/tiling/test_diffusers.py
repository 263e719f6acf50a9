import pytest
import torch

from bitpress import tiling
from tests.tiling.cases import assert_close, measure, smallest

diffusers = pytest.importorskip("diffusers")


def check(function, x, pick, shares, tolerance=1e-4, slack=0):
    """`shares` place the budgets between the smallest and the measured uncut peak."""
    expected, uncut = measure(lambda: pick(function(x)), x.device)
    least = smallest(lambda budget: tiling.plan(function, x, budget=budget))
    plans = []
    for share in shares:
        small = tiling.fit(function, least + int(share * max(uncut - least, 0)))
        got, peak = measure(lambda small=small: pick(small(x)), x.device)
        plans.append(small.plan(x))
        assert not plans[-1].untouched
        assert peak <= plans[-1].peak <= 1.15 * peak + slack
        if x.dtype == torch.float32:
            assert (got - expected).abs().max() < tolerance * max(expected.abs().max(), 1)
        else:
            assert (got - expected).float().norm() < tolerance * expected.float().norm()
    return plans


def picture(height, width):
    return torch.nn.functional.interpolate(torch.rand(1, 3, 9, 7) * 2 - 1, (height, width), mode="bicubic")


def test_the_real_autoencoder_at_an_odd_size(always_cut):
    vae = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    x, policy = picture(107, 45), tiling.Policy(most_bands=6, most_work_percent=200)
    latent = vae.encode(x).latent_dist
    for function, given, pick in [
        (vae.encode, x, lambda out: out.latent_dist.mean),
        (vae.decode, latent.mean, lambda out: out.sample),
    ]:
        least = smallest(lambda budget, f=function, x=given: tiling.plan(f, x, budget=budget, policy=policy))
        small = tiling.fit(function, least, policy=policy)
        assert max(small.plan(given).bands) > 1
        assert_close(pick(small(given)), pick(function(given)))


def autoencoder(widths, groups=32):
    blocks = {
        f"{way.lower()}_block_types": (f"{way}{part}Block2D",) * len(widths)
        for way, part in [("Down", "Encoder"), ("Up", "Decoder")]
    }
    return diffusers.AutoencoderKL(
        block_out_channels=widths, layers_per_block=2, norm_num_groups=groups, **blocks
    ).eval()


def test_a_narrow_autoencoder_in_a_batch_with_its_peak():
    vae = autoencoder((16, 32, 32), 4)
    assert (
        check(vae.decoder, torch.randn(2, 4, 37, 25), lambda out: out, [0.5, 0.02], slack=1 << 20)[
            -1
        ].extra_work
        > 0
    )
    check(vae.encoder, picture(203, 151), lambda out: out, [0.3], slack=1 << 20)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_narrow_wan_decoder(batch):
    vae = diffusers.AutoencoderKLWan(base_dim=8, z_dim=4, num_res_blocks=1).eval()
    (plan,) = check(vae.decode, torch.randn(batch, 4, 3, 19, 7), lambda out: out.sample, [0.3], slack=1 << 20)
    assert plan.extra_work == 0


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)], ids=str)
@pytest.mark.parametrize("part", ["decoder", "encoder", "wan"])
def test_full_widths_on_a_gpu(part, dtype, tolerance):
    if part == "wan":
        function, x = (
            diffusers.AutoencoderKLWan().eval().to("cuda", dtype).decode,
            torch.randn(1, 16, 3, 31, 40),
        )
    else:
        function = getattr(autoencoder((128, 256, 512, 512)).to("cuda", dtype), part)
        x = torch.randn(1, 4, 121, 97) if part == "decoder" else picture(971, 777)
    torch.nn.functional.linear(
        *[torch.ones(8, 8, device="cuda", dtype=dtype)] * 2
    )  # takes cuBLAS's workspace
    shares = [0.15, 0.03] if dtype == torch.bfloat16 else [0.01]
    check(function, x.to("cuda", dtype), lambda out: getattr(out, "sample", out), shares, tolerance, 40 << 20)
