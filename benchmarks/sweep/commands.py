"""The commands on real models, beside a script that loads and saves the same file with safetensors."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.samples import OTHER_MODELS
from benchmarks.sweep.cases import Case, family
from bitpress.cli import DEMO_MODEL

LOAD = "import sys, safetensors.torch as s; x = {k: v.clone() for k, v in s.load_file(sys.argv[1]).items()}"
LIST = "import sys, safetensors; print(safetensors.safe_open(sys.argv[1], 'numpy').keys())"
GENERATE = """import sys, torch, transformers
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])(torch.ones(1, 512, dtype=torch.int64))"""


def python(*arguments):
    return partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


@family((), (1,), "")
def commands(_device, _size):
    from huggingface_hub import snapshot_download

    command = partial(python, "-m", "bitpress")
    for name, (model, file, _) in OTHER_MODELS.items():
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            source, archive, out = Path(folder, "source"), Path(folder, "a.bp"), Path(folder, "out")
            snapshot_download(model, allow_patterns=[file, "config.json"], local_dir=source)
            load, case = python("-c", LOAD, source / file), partial(Case, input=name, against="safetensors")
            copy = python("-c", f"{LOAD}; s.save_file(x, sys.argv[2])", source / file, Path(folder, "copy"))
            yield case("bitpress pack", ours=command("pack", source, archive, "--force"), other=copy)
            command("pack", source, archive, "--force")()
            yield case("bitpress unpack", ours=command("unpack", archive, out, "--force"), other=copy)
            yield case("bitpress verify", ours=command("verify", archive), other=load)
            yield case(
                "bitpress info", ours=command("info", archive), other=python("-c", LIST, source / file)
            )
            target = "int8" if name in ("Whisper", "T5") else "fp16"
            convert = command("convert", source, Path(folder, "small"), "--to", target, "--force")
            yield Case("bitpress convert", f"{name}, {target}", convert, "safetensors", copy)
    yield Case("bitpress demo", "", command("demo"), "its prefill", python("-c", GENERATE, DEMO_MODEL))
