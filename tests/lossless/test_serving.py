import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import bitpress as bp
from bitpress.lossless.jobs import plan_layout
from bitpress.lossless.levels import LEVELS
from tests.helpers import FLOATS, Guarded, assert_same, buffer_for, random_bits, raw, run_python
from tests.lossless.cases import mixed


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.many_cases
def test_the_used_part_of_a_buffer_is_enough(level, device, dtype):
    x = mixed(dtype).to(device)
    buffer, out = buffer_for(x), Guarded(len(x), dtype, device)
    bp.compress_into(x, buffer, level)
    size = bp.compressed_size(buffer)
    assert size == buffer[:8].view(torch.int64).item() == bp.compress(x, level).nbytes
    bp.decompress_into(buffer[:size].clone(), out.tensor, level)
    assert_same(out.tensor, x)
    out.check()
    assert (
        bp.Compressed.from_buffer(buffer, x.shape, dtype, level).to_bytes()
        == bp.compress(x, level).to_bytes()
    )


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8], ids=str)
@pytest.mark.parametrize("count", [0, 63, 4096 + 64 + 63])
@pytest.mark.many_cases
def test_the_worst_values_stay_within_the_bound(level, device, count, dtype):
    buffer = Guarded(bp.compress_bound(count, dtype), torch.uint8, device)
    bp.compress_into(random_bits(count, dtype).to(device), buffer.tensor, level)
    buffer.check()


@given(
    st.integers(0, 2**45) | st.integers(0, 10**5), st.sampled_from([*FLOATS, torch.uint8, torch.complex128])
)
def test_the_bound_covers_every_layout(count, dtype):
    bound = bp.compress_bound(count, dtype)
    assert bound % 128 == 0
    assert bound <= bp.compress_bound(count + 1, dtype) <= count * dtype.itemsize * 1.01 + 2200
    for level in LEVELS.values():
        layout = plan_layout(level, dtype, (count,))
        assert layout.bound <= bound


def test_no_stale_byte_is_left_in_the_used_part(level, device):
    x = torch.randn(2048 + 64 * 9 + 3).bfloat16().to(device)
    clean, stale = buffer_for(x).zero_(), buffer_for(x)
    bp.compress_into(x, clean, level)
    bp.compress_into(x, stale, level)
    size = bp.compressed_size(clean)
    assert_same(stale[:size], clean[:size])


def assert_refused(backend, buffer, out, level="fast"):
    if backend == "numba":
        with pytest.raises(bp.CorruptDataError):
            bp.decompress_into(buffer, out, level)
    else:
        bp.decompress_into(buffer, out, level)
        assert set(raw(out)) == {255}


@pytest.mark.parametrize(
    ("count", "dtype"),
    [(4100, torch.float16), (4099, torch.bfloat16), (99, torch.float32), (4100, torch.int8)],
)
def test_another_dtype_or_length_never_looks_like_data(level, backend, device, count, dtype):
    buffer = buffer_for(torch.empty(9000, device=device))
    bp.compress_into(torch.randn(4100).bfloat16().to(device), buffer, level)
    assert_refused(backend, buffer, torch.zeros(count, dtype=dtype, device=device), level)
    with pytest.raises(bp.CorruptDataError, match="does not hold"):
        bp.Compressed.from_buffer(buffer, (count,), dtype, level)


def test_a_buffer_that_was_never_written_or_is_cut(backend, device):
    x = torch.randn(4096).bfloat16().to(device)
    buffer = buffer_for(x)
    assert_refused(backend, buffer, torch.zeros_like(x))
    with pytest.raises(bp.CorruptDataError, match="no whole stream"):
        bp.compressed_size(buffer)
    bp.compress_into(x, buffer)
    assert_refused(backend, buffer[: bp.compressed_size(buffer) - 4], torch.zeros_like(x))
    with pytest.raises(bp.CorruptDataError, match="cut short"):
        bp.decompress_into(buffer[:1000], torch.zeros_like(x))


def test_a_damaged_buffer_is_not_serialised():
    x = torch.randn(4096).bfloat16()
    buffer = buffer_for(x)
    bp.compress_into(x, buffer)
    buffer[128 + 4096 :][:1536] = 255
    with pytest.raises(bp.CorruptDataError, match="does not match"):
        bp.Compressed.from_buffer(buffer, x.shape, x.dtype).to_bytes()


def test_forged_streams_stay_inside_their_buffers(level, backend, device):
    """The result must not depend on what lies around the buffer."""
    rng, x = random.Random(0), mixed(torch.bfloat16).to(device)
    good = buffer_for(x)
    bp.compress_into(x, good, level)
    size = bp.compressed_size(good)
    for _ in range(1000 if backend == "numba" or device.type == "cuda" else 3):
        buffer = Guarded(size, torch.uint8, device)
        buffer.tensor.copy_(good[:size])
        for _ in range(6):
            buffer.tensor[rng.randrange(16, rng.choice([48, 312, size]))] = rng.choice(
                [255, rng.randrange(256)]
            )
        results = []
        for surroundings in (0, 0x55):
            buffer.all[: buffer.MARGIN] = buffer.all[-buffer.MARGIN :] = surroundings
            out = Guarded(len(x), x.dtype, device)
            try:
                bp.decompress_into(buffer.tensor, out.tensor, level)
            except bp.CorruptDataError:
                assert backend == "numba"
            out.check()
            results.append(out.tensor)
        assert_same(*results)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, b: bp.compress_into(x, b[:400]), ValueError, "400 bytes but needs"),
        (lambda x, b: bp.compress_into(x, b[1:]), ValueError, "multiple of 16"),
        (lambda x, b: bp.compress_into(x, b.view(torch.int8)), TypeError, "uint8"),
        (lambda x, b: bp.compress_into(x, b[::2]), ValueError, "contiguous"),
        (lambda x, b: bp.compress_into(b[256:300], b), ValueError, "overlaps"),
        (lambda x, b: bp.decompress_into(b, b[256:300]), ValueError, "overlaps"),
        (lambda x, b: bp.decompress_into(bytes(b), x), TypeError, "buffer must be a torch.Tensor"),
        (lambda x, b: bp.compress_bound(-1, x.dtype), ValueError, "negative"),
        (lambda x, b: bp.compress_bound(1e6, x.dtype), TypeError, "integer"),
    ],
)
def test_bad_arguments(call, error, message):
    x = torch.randn(256)
    with pytest.raises(error, match=message):
        call(x, buffer_for(x))


def test_compiled_in_one_graph_for_every_length(level, device):
    def step(x, buffer):
        bp.compress_into(x * 2, buffer, level)
        out = torch.empty_like(x)
        bp.decompress_into(buffer, out, level)
        return out / 2

    torch.compiler.reset()
    compiled = torch.compile(
        step, fullgraph=True, dynamic=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    buffer = buffer_for(torch.empty(6000, device=device))
    for count in (100, 4096, 5001):
        x = torch.randn(count).bfloat16().to(device)
        with torch.compiler.set_stance("default" if count == 100 else "fail_on_recompile"):
            assert_same(compiled(x, buffer), x)
        assert bp.compressed_size(buffer) == bp.compress(x * 2, level).nbytes


def test_operators_follow_torchs_rules():
    x = torch.randn(5000).bfloat16()
    buffer = buffer_for(x)
    bp.compress_into(x, buffer)
    results = torch.library.opcheck(torch.ops.bitpress.compress_into, (x, buffer, "fast"))
    results |= torch.library.opcheck(torch.ops.bitpress.decompress_into, (buffer, x.clone(), "fast"))
    assert set(results.values()) == {"SUCCESS"}


def test_first_use_may_be_inside_compiled_code():
    code = """
        import torch, bitpress as bp

        @torch.compile(fullgraph=True, backend="aot_eager")
        def serving(x):
            buffer = x.new_empty(bp.compress_bound(x.numel(), x.dtype), dtype=torch.uint8)
            out = torch.empty_like(x)
            bp.compress_into(x, buffer)
            bp.decompress_into(buffer, out)
            return out

        @torch.compile(backend="aot_eager")
        def plain(x):
            return bp.decompress(bp.compress(x + 0)) + 0

        x = torch.randn(5000)
        print(torch.equal(serving(x), x), torch.equal(plain(x), x))
    """
    assert run_python(code).split() == ["True", "True"]


def test_a_tracer_sees_both_calls():
    def round_trip(x, buffer):
        bp.compress_into(x, buffer)
        bp.decompress_into(buffer, out := torch.empty_like(x))
        return out

    x, y = torch.randn(2, 5000).bfloat16()
    assert_same(make_fx(round_trip)(x, buffer_for(x))(y, buffer_for(y)), y)
