import pytest
import torch

import bitpress as bp
from tests.helpers import assert_same, buffer_for


def assorted(device):
    tensors = [torch.randn(count).bfloat16().to(device) for count in (4096, 0, 5, 4200, 64)]
    matrix = torch.randn(40, 30).to(device)
    return [*tensors, matrix, matrix.t(), matrix.half()[:, :20], torch.arange(100).to(device)]


def test_a_batch_equals_single_calls(level, device):
    tensors = assorted(device)
    batch = bp.compress_batch(iter(tensors), level)
    assert [c.to_bytes() for c in batch] == [bp.compress(x, level).to_bytes() for x in tensors]
    assert all(c._parts.runs.untyped_storage().nbytes() == len(c._parts.runs) for c in batch)
    for got, x in zip(bp.decompress_batch(batch), tensors, strict=True):
        assert_same(got, x)


def test_empty_batches():
    assert bp.compress_batch([]) == bp.decompress_batch([]) == []
    bp.Batch([], []).compress()
    bp.Batch([], []).decompress()


def test_a_prepared_batch_sees_new_values(level, device):
    tensors = assorted(device)
    buffers, outs = list(map(buffer_for, tensors)), list(map(torch.zeros_like, tensors))
    sender, receiver = bp.Batch(tensors, buffers, level), bp.Batch(outs, buffers, level)
    for _ in range(2):
        for x in tensors:
            x.mul_(3)
        sender.compress()
        receiver.decompress()
        for out, x in zip(outs, tensors, strict=True):
            assert_same(out, x)
    bp.decompress_into(buffers[3], outs[3].zero_(), level)
    assert_same(outs[3], tensors[3])


def test_a_batch_follows_memory_that_moves(device):
    x = torch.randn(5000).bfloat16().to(device)
    buffer = buffer_for(x)
    batch = bp.Batch([x], [buffer])
    batch.compress()
    buffer.untyped_storage().resize_(8 * len(buffer))
    x.data = x * 3
    batch.compress()
    assert_same(bp.decompress(bp.Compressed.from_buffer(buffer, x.shape, x.dtype)), x)
    x.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="holds no memory"):
        batch.decompress()


def test_a_batch_follows_a_new_shape_at_the_same_address():
    x = torch.randn(80, 80)
    whole, buffer = x.view(-1), buffer_for(x)
    batch = bp.Batch([x], [buffer])
    x.t_()
    batch.compress()
    assert_same(bp.decompress(bp.Compressed.from_buffer(buffer, x.shape, x.dtype)), x)
    x.data = whole[:100]
    with pytest.raises(bp.CorruptDataError, match="100 values"):
        batch.decompress()


def test_like_tensors_share_one_launch(triton_device, monkeypatch):
    from bitpress._core import launch

    launched, real = [], launch.launch

    def record(device, kernels, *rest):
        launched.extend(kernel.function.__name__ for kernel in kernels)
        real(device, kernels, *rest)

    monkeypatch.setattr(launch, "launch", record)
    bp.decompress_batch(bp.compress_batch(torch.randn(n).bfloat16().to(triton_device) for n in range(60, 70)))
    assert launched == ["start_kernel", "encode_kernel", "decode_kernel"]


def test_a_batch_compiles_in_one_graph(level, device):
    def step(tensors, buffers):
        outs = [torch.empty_like(x) for x in tensors]
        bp.Batch([-x for x in tensors], buffers, level).compress()
        bp.Batch(outs, buffers, level).decompress()
        return [-out for out in outs]

    tensors = [torch.randn(count).bfloat16().to(device) for count in (100, 700)]
    compiled = torch.compile(
        step, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    for out, x in zip(compiled(tensors, list(map(buffer_for, tensors))), tensors, strict=True):
        assert_same(out, x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, b: bp.Batch([x, x], [b]), "2 tensors but 1 buffers"),
        (lambda x, b: bp.Batch([x, x], [b, b[128:]]), r"buffers\[1\] overlaps"),
        (lambda x, b: bp.Batch([x, b[:64]], [b, b.clone()]), r"buffers\[0\] overlaps"),
        (lambda x, b: bp.Batch([x, x], [b, b[:256].clone()]).compress(), r"buffers\[1\] has 256 bytes"),
        (lambda x, b: bp.Batch([x], [b[:256]]).decompress(), r"buffers\[0\] is cut short"),
        (lambda x, b: bp.Batch([x[:1].expand(9)], [b]).decompress(), r"tensors\[0\] .* share memory"),
        (lambda x, b: bp.Batch([x, x], [b, b.clone()]).decompress(), "filled share memory"),
        (lambda x, b: bp.Batch([x], [b]).decompress(), "does not hold"),
    ],
)
def test_bad_arguments(call, message):
    x = torch.randn(256)
    with pytest.raises(ValueError, match=message):
        call(x, buffer_for(x))
