"""Threads, forks, imports and the cache of compiled code."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bitpress as bp
from tests.helpers import assert_same, run_python


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_bytes_do_not_depend_on_the_thread_count(level, threads):
    x = torch.randn(3_000_001).bfloat16()
    blobs = set()
    for count in (1, 2, 5):
        threads(count)
        compressed = bp.compress(x, level)
        assert_same(bp.decompress(compressed), x)
        blobs.add(compressed.to_bytes())
    assert len(blobs) == 1


def test_a_batch_is_split_among_threads_anywhere(level, threads):
    threads(3)
    tensors = [
        torch.randn(count).to(dtype)
        for count in (700_001, 3, 0, 1_300_000)
        for dtype in (torch.half, torch.int8)
    ]
    for got, x in zip(bp.decompress_batch(bp.compress_batch(tensors, level)), tensors, strict=True):
        assert_same(got, x)


def test_many_python_threads(level):
    tensors = [torch.randn(1_100_000 + i).bfloat16() for i in range(16)]
    with ThreadPoolExecutor(8) as pool:
        for got, x in zip(
            pool.map(lambda x: bp.decompress(bp.compress(x, level)), tensors), tensors, strict=True
        ):
            assert_same(got, x)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_a_fork_and_at_exit():
    code = """
        import atexit, os, signal, torch, bitpress as bp
        torch.set_num_threads(2)
        x = torch.randn(4_000_000).bfloat16() * 2
        blob = bp.compress(x).to_bytes()

        def works():
            return bp.compress(bp.decompress(bp.Compressed.from_bytes(blob))).to_bytes() == blob

        if os.fork() == 0:
            signal.alarm(120)
            os._exit(0 if works() else 1)
        print(os.wait()[1])
        atexit.register(lambda: print(works()))
    """
    assert run_python(code).split() == ["0", "True"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_during_another_threads_first_call():
    code = """
        import os, signal, threading, time, torch
        from bitpress import compress
        threading.Thread(target=compress, args=[torch.ones(99)]).start()
        time.sleep(0.05)
        if os.fork() == 0:
            signal.alarm(120)
            compress(torch.ones(99))
            os._exit(0)
        print(os.wait()[1])
    """
    assert run_python(code).strip() == "0"


def test_compilers_load_when_needed_and_their_code_is_cached():
    code = """
        import sys, bitpress as bp
        loaded = lambda: [name for name in ("torch", "numba", "triton") if name in sys.modules]
        assert loaded() == []
        compress, _ = bp.compress, (bp.Batch, bp.compress_into)
        assert loaded() == ["torch"], loaded()
        import torch
        compress(torch.ones(99))
        assert loaded() == ["torch", "numba"], loaded()
        print(sum(sys.modules["bitpress.lossless.fast.cpu"].encode.stats.cache_hits.values()))
    """
    run_python(code)
    assert run_python(code).strip() == "1"
