import contextlib
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import bitpress as bp
from bitpress import transfer
from bitpress.transfer import frames, links
from tests.helpers import assert_same, random_bits
from tests.transfer.ranks import WAYS, run_ranks

PATIENCE = 4  # seconds


def samples(device):
    """The same on every rank."""
    large = torch.randn(7, 90, 128).bfloat16().to(device)
    odd = [large[0, 0, 0], large[:, :0], random_bits(999, torch.float8_e4m3fn).to(device), large[..., 1] > 0]
    return [large, large.transpose(0, 2), large[0, 0, 0], odd, [], [large], list(large.view(630, 128)[:, :8])]


def assert_same_payload(got, expected, device):
    assert isinstance(got, list) == isinstance(expected, list)
    for x, y in zip(got, expected, strict=True) if isinstance(got, list) else [(got, expected)]:
        assert x.device.type == device.type
        assert_same(x, y)


def between_two(rank, device):
    payloads, peer = samples(device), 1 - rank
    for x, level in [*((x, "fast") for x in payloads), (payloads[0], "dense")]:
        if rank == 0:
            transfer.send(x, 1, level=level)
        else:
            assert_same_payload(transfer.recv(0, device), x, device)

    # Several at once keep their order, also with a plain call after them, and leave torch's messages alone.
    if rank == 1:
        works = [transfer.isend(x, 0) for x in payloads]
        transfer.send(payloads[0], 0)
        assert all(work.wait() is None and work.is_completed() for work in works)
    else:
        works = [transfer.irecv(1, device) for _ in payloads]
        assert_same_payload([transfer.recv(1, "cpu")], payloads[:1], torch.device("cpu"))
        for work, x in zip(works, payloads, strict=True):
            assert_same_payload(work.wait(), x, device)
    if dist.get_backend() == "gloo":
        coming = [transfer.irecv(peer, device, tag=tag) for tag in (1, 0)]
        going = [transfer.isend(payloads[tag] * rank, peer, tag=tag) for tag in (0, 1)]
        plain = torch.tensor(rank)
        (dist.send if rank else dist.recv)(plain, peer)
        assert plain == 1
        assert_same_payload(
            [work.wait() for work in coming], [payloads[tag] * peer for tag in (1, 0)], device
        )
        assert [work.wait() for work in going] == [None, None]

    layers = list(payloads[0].view(2, 5, 63, 128).clone() * (1 - rank))
    pool = bp.PagedPool(layers)
    if rank == 0:
        for _ in range(2):
            transfer.send(pool[[4, 1, 2]], 1)
    else:
        with pytest.raises(ValueError, match=r"out must have shape .* out is unchanged"):
            transfer.recv(0, out=pool[[0, 1]])
        assert not layers[0].any()
        transfer.irecv(0, out=pool[[0, 3, 2]]).wait()
        assert_same(torch.stack(layers)[:, [0, 3, 2]], payloads[0].view(2, 5, 63, 128)[:, [4, 1, 2]])

    for call, message in [
        (lambda: transfer.send(payloads[0], rank), "dst must be one of the group's ranks"),
        (lambda: transfer.recv(None), "src must be one of"),
        (lambda: transfer.isend([payloads[0], 3], peer), r"x\[1\] must be a torch.Tensor"),
        (lambda: transfer.send(payloads[0], peer, tag=-1), "tag must be"),
        (lambda: transfer.send(payloads[0], peer, level="best"), "level must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    dist.barrier()


def among_three(rank, device):
    payloads = samples(device)
    for source, x in enumerate(payloads[:4]):
        assert_same_payload(
            transfer.broadcast(x if rank == source % 3 else None, source % 3, device=device), x, device
        )
    filled = payloads[0] * (rank == 2)
    assert transfer.broadcast(filled, 2) is filled
    with pytest.raises(ValueError, match="src must be one of"):
        transfer.broadcast(filled, 3)
    assert_same(filled, payloads[0])
    mixed = [payloads[3], payloads[0], []]
    for got, x in zip(transfer.all_gather(mixed[rank], device=device), mixed, strict=True):
        assert_same_payload(got, x, device)
    group = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(ValueError, match="no member"):
            transfer.all_gather(filled, group)
    else:
        assert_same_payload(transfer.all_gather(filled * rank, group), [filled, filled * 2], device)
        assert_same(transfer.broadcast(filled if rank == 2 else None, 2, group), filled)
    dist.barrier()


def fails_in_time(call, error, message=None):
    start = time.monotonic()
    with pytest.raises(error, match=message):
        call()
    assert time.monotonic() - start < PATIENCE + 3


def impatient_group(rank, x):
    """After a first transfer, so that no compiler counts against the timeout."""
    transfer.send(x, 1) if rank == 0 else transfer.recv(0, x.device)
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=PATIENCE if dist.get_backend() == "gloo" else 100))
    transfer.send(x, 1, group) if rank == 0 else transfer.recv(0, x.device, group)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=PATIENCE), group)
    return group


def at_frame(number, act):
    """Makes this process misbehave when it has sealed that frame."""

    def seal(*given):
        for k, frame in enumerate(frames.seal(*given)):
            if k == number:
                act(frame)
            yield frame

    links.seal = seal


def nonsense(rank, device):
    x = samples(device)[0]
    cases = [
        (0, lambda frame: frame.random_(256), "no bitpress message"),
        (7, lambda frame: frame[-300].add_(1), "checksum"),
    ]
    for number, act, message in cases:
        group = impatient_group(rank, x)
        if rank == 0:
            at_frame(number, act)
            with contextlib.suppress(RuntimeError):
                transfer.send(x, 1, group)
            links.seal = frames.seal
        else:
            fails_in_time(
                transfer.irecv(0, device, group).wait, bp.CorruptDataError, f"rank 0 is damaged.*{message}"
            )
            fails_in_time(lambda group=group: transfer.recv(0, device, group), RuntimeError, "out of step")
    dist.barrier()


def death(rank, device):
    x = samples(device)[0]
    group = impatient_group(rank, x)
    if rank == 0:
        at_frame(5, lambda _: os._exit(0))
        transfer.send(x, 1, group)
    fails_in_time(lambda: transfer.recv(0, device, group), (RuntimeError, bp.CorruptDataError))


def early_death(rank, device):
    group = dist.new_group(timeout=timedelta(seconds=PATIENCE if dist.get_backend() == "nccl" else 100))
    dist.barrier()
    if rank == 1:
        work = transfer.irecv(0, device, group)
        fails_in_time(work.wait, RuntimeError)


def silence(rank, device):
    x = samples(device)[0]
    group = impatient_group(rank, x)
    if rank == 1:
        fails_in_time(lambda: transfer.recv(0, device, group), RuntimeError)
    elif dist.get_backend() == "gloo":
        with contextlib.suppress(RuntimeError):
            dist.send(random_bits(1 << 20, torch.uint8), 1, group)
    dist.barrier()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("scenario", [between_two, among_three, nonsense, death, early_death, silence])
def test_in_real_processes(scenario, way, tmp_path):
    run_ranks(scenario, way, tmp_path, 3 if scenario is among_three else 2)


def test_without_a_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        transfer.recv(0)
