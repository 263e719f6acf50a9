"""What a plain installation has, and what it says about the rest."""

import ast
import re
import sys
import tomllib
from pathlib import Path

from tests.helpers import run_python

ROOT = Path(__file__).parent.parent

PLAIN = """
    import os, sys

    os.chdir(sys.argv[1])
    sys.modules.update(dict.fromkeys(["triton", "transformers", "safetensors", "diffusers", "lmcache"]))

    import pytest, torch
    import bitpress as bp
    from bitpress import *
    from bitpress._core import backend
    from bitpress.cli import app

    x, table = torch.randn(128, 512).bfloat16(), torch.zeros(1, 1, dtype=torch.int32)
    q, keys = quant.quantize(x, "int8"), kv.PagedCache.zeros(1, "fp8_scaled", 128, 32)
    weights = torch.ones(4, 256), torch.ones(128), torch.ones(99, 2, 32)
    on_both = [
        lambda: decompress(compress(x)),
        lambda: decompress(compress(x, "dense")),
        lambda: quant.quantize(x, "int8"),
        q.dequantize,
        lambda: linear(x[:1], q),
        lambda: topk(x, 4),
        lambda: kv.Compressor(keys, *weights, max_sequences=1)(x[:8], [0], table),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "uses_triton", lambda _: True)
        for call in on_both:
            with pytest.raises(ImportError, match="pip install triton"):
                call()
    for call in on_both:
        call()
    transfer.HostStore("1MiB").offload(x)
    bp.nn.compress_model(torch.nn.Sequential(torch.nn.Linear(512, 128)).bfloat16())(x)
    save_file({"layers.0.up_proj.weight": x}, "model.bp")
    assert torch.equal(*load_file("model.bp").values(), x)
    app(["convert", "model.bp", "small", "--to", "int8"], standalone_mode=False)
    app(["convert", "small", "llama", "--to", "bf16"], standalone_mode=False)

    with open("llama/config.json", "w") as file:
        file.write('{"model_type": "llama"}')
    for words in ["demo"], ["convert", "llama", "smaller", "--to", "int4"]:
        with pytest.raises(SystemExit, match="pip install .*transformers"):
            app(words)
    for name, package in [("hf", "transformers"), ("lmcache", "lmcache")]:
        with pytest.raises(ImportError, match=f"pip install .*{package}"):
            __import__(f"bitpress.{name}")
"""


def test_without_triton_and_extras_the_rest_works_and_errors_say_what_to_install(tmp_path):
    run_python(PLAIN, tmp_path)


def test_the_declared_packages_are_those_imported():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    declared = {
        re.match(r"[\w-]+", line)[0].replace("-", "_")
        for line in project["dependencies"] + extras["transformers"] + extras["lmcache"]
    }
    imported = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    # typing_extensions is for type checkers, which bring their own.
    assert imported - sys.stdlib_module_names - {"bitpress", "typing_extensions"} == declared
