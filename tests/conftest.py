import os
import re
import zlib
from collections import Counter
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

OPTIONAL = ["diffusers", "lmcache", "matplotlib", "tokenizers", "transformers", "triton"]
OPTIONAL += ["auto_round", "comfy_kitchen", "compressed_tensors", "modelopt"]
MISSING = [name for name in OPTIONAL if not find_spec(name)]


def skip_if_not_installed(report):
    """Goes by the error's text, which may come from another process. test_install.py covers the library."""
    if report.failed and MISSING and "test_install.py" not in report.nodeid:
        error = rf"(?m)^E .*(?:No module named '|needs )({'|'.join(MISSING)})\b"
        if found := re.search(error, report.longreprtext):
            report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {found[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_if_not_installed((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_if_not_installed((yield))


def pytest_collection_modifyitems(items):
    """The interpreter takes seconds for a dense block, so it runs a fifth of a long list of cases."""
    items.sort(key=lambda item: "gfx942" not in item.name)  # the longest start first
    seen = Counter()
    for item in items:
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        slow = not HAS_GPU and (chosen.get("backend"), chosen.get("level")) == ("triton", "dense")
        if slow and item.get_closest_marker("many_cases"):
            if seen[item.originalname] % 5:
                item.add_marker(pytest.mark.skip("runs on a GPU only"))
            seen[item.originalname] += 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
    torch.manual_seed(zlib.crc32(item.nodeid.encode()))


@pytest.fixture
def triton_device(monkeypatch):
    """The device on which Triton kernels run: the GPU, or else the CPU through the interpreter."""
    if HAS_GPU:
        return torch.device("cuda", 0)
    pytest.importorskip("triton")
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    from bitpress._core import backend, launch

    def interpret(_device, kernels, grids, arguments, constants):
        for kernel, programs in zip(kernels, grids, strict=True):
            patched.clear()
            if programs:
                kernel.function[(programs,)](*arguments, *constants, 0)

    def splat(builder, result_type, scalar):
        # The interpreter gives a comparison of scalars its operands' type, and then rejects it as a mask.
        out = real_splat(builder, result_type, scalar)
        out.data = out.data.astype(scalar.data.dtype) if scalar.data.dtype == bool else out.data
        return out

    def call(function, *arguments, **options):
        # The interpreter patches the language anew for each device function, which is most of its time.
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return real_call(function, *arguments, **options)

    def patch_tensor(tensor, scope):
        # Triton 3.6 cannot take a scalar as a loop's bound under NumPy 2.4.
        real_patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    real_patch_tensor = interpreter._patch_lang_tensor
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    patched, real_call = set(), InterpretedFunction.__call__
    monkeypatch.setattr(InterpretedFunction, "__call__", call)
    real_splat = InterpreterBuilder.create_splat
    monkeypatch.setattr(InterpreterBuilder, "create_splat", splat)
    monkeypatch.setattr(launch, "launch", interpret)
    monkeypatch.setattr(backend, "uses_triton", lambda _: True)
    return torch.device("cpu")


@pytest.fixture(params=["numba", "triton"])
def backend(request):
    return request.param


@pytest.fixture
def device(request, backend):
    """Runs a test on each back end."""
    return torch.device("cpu") if backend == "numba" else request.getfixturevalue("triton_device")


@pytest.fixture(params=["fast", "dense"])
def level(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """Each real device, which leaves out Triton's interpreter."""
    return torch.device(request.param)
