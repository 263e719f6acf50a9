import os

import pytest

from tests.helpers import run_python

pytest.importorskip("triton")

MOST = 99 if os.environ.get("BITPRESS_ALL_VARIANTS") else 1  # all take minutes


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100", "gfx942"])
@pytest.mark.parametrize("family", ["fast", "dense", "quant", "select", "kv", "tiling", "matmul", "transfer"])
def test_kernels_compile_without_spills(family, arch):
    lines = run_python(
        "import sys, tests.build_kernels as b; b.main(*sys.argv[1:3], int(sys.argv[3]))", family, arch, MOST
    ).splitlines()
    assert lines
    allowed = {"kv": 32, "matmul": 64}.get(family, 0)  # bytes; register caps trade a few for another program
    assert [line for line in lines if int(line.split()[0]) > allowed] == []
