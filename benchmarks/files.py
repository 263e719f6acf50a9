"""Times checkpoints on disk beside safetensors and ZipNN, from the page cache, and checks every result."""

import filecmp
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch

import bitpress as bp
from benchmarks import harness, peers, samples
from benchmarks.harness import MIB
from bitpress.cli import DEMO_MODEL
from bitpress.files import safetensors_header, sources, writer

MODELS = {DEMO_MODEL: "bfloat16", "distilbert/distilbert-base-uncased": "float32"}


def pack(plain, archive, level):
    writer.pack(sources.find(str(plain)), archive, level, True, lambda _: None)


def add_load(run, case, plain, codec, load, stored, pack_seconds=None):
    """Times a call that returns all of a file's tensors."""
    expected = safetensors.torch.load_file(plain)

    def call():
        loaded = load()
        if run.args.device == "cuda":
            torch.cuda.synchronize()
        return loaded

    loaded = call()
    if not all(harness.same_bits(loaded[name].cpu(), x) for name, x in expected.items()):
        raise SystemExit(f"{codec} returned wrong bits for {case}")
    del loaded
    add(run, case, plain, codec, stored, pack_seconds, harness.host([call]))


def add(run, case, plain, codec, stored, pack_seconds, load_seconds):
    size, threads = plain.stat().st_size, torch.get_num_threads()
    method = f"{threads} thread{'s' * (threads > 1)}"
    encode_us = pack_seconds and pack_seconds * 1e6
    run.add(
        data=case,
        bytes=size,
        method=method,
        codec=codec,
        ratio=size / stored,
        encode_us=encode_us,
        decode_us=load_seconds * 1e6,
    )


def time_zipnn(run, case, plain, dtype):
    """From memory to memory, which spares it the reading and writing that bitpress's figures include."""
    from zipnn import ZipNN

    data, done = plain.read_bytes(), {}
    codec = ZipNN(bytearray_dtype=dtype, threads=torch.get_num_threads())

    def encode():
        done["blob"] = codec.compress(done["victim"])

    encode.prepare = lambda: done.update(victim=bytearray(data))
    seconds = (
        harness.host([encode]),
        harness.host([lambda: done.update(restored=codec.decompress(done["blob"]))]),
    )
    if bytes(done["restored"]) != data:
        raise SystemExit(f"ZipNN returned wrong bits for {case}")
    add(run, case, plain, "ZipNN", len(done["blob"]), *seconds)


def time_checkpoint(run, case, plain, archive):
    device = run.args.device
    for level in ("dense", "fast"):
        seconds = (
            harness.host([lambda level=level: pack(plain, archive, level)])
            if device == "cpu"
            else pack(plain, archive, level)
        )
        add_load(
            run, case, plain, level, lambda: bp.load_file(archive, device), archive.stat().st_size, seconds
        )
    if device == "cuda":
        add_load(
            run,
            case,
            plain,
            "safetensors",
            lambda: safetensors.torch.load_file(plain, device),
            plain.stat().st_size,
        )


def on_cpu(run, folder):
    from huggingface_hub import hf_hub_download

    for threads in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        for name, dtype in MODELS.items():
            case = f"{name.partition('/')[2]}, {dtype}"
            if run.wants(f"{case} {threads}"):
                plain = Path(hf_hub_download(name, "model.safetensors"))
                time_checkpoint(run, case, plain, folder / "a.bp")
                if peers.has_zipnn():
                    time_zipnn(run, case, plain, dtype)


def on_gpu(run, folder):
    rows = samples.load()["weights"].view(-1, 576)
    for count, size in [(256, MIB), (64, 64 * MIB)]:
        case = f"{count} bf16 tensors of {size // MIB} MiB"
        if run.wants(case):
            safetensors.torch.save_file(
                {str(i): samples.tiled(rows, size, 99 * i) for i in range(count)}, folder / "plain"
            )
            time_checkpoint(run, case, folder / "plain", folder / "a.bp")


def command(*arguments):
    """Runs the command line, and returns the most memory that it held, in MB."""
    code = (
        "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()));"
        "import bitpress.__main__"
    )
    output = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], check=True, capture_output=True, text=True
    ).stdout
    return int(output.partition("VmHWM:")[2].split()[0]) * 1.024e-3


def time_commands(run, folder):
    """The small file shows what the imports cost; the large one is a single tensor."""
    data = samples.load()["weights"].view(torch.uint8).numpy()
    for copies in (1, 10**10 // data.size + 1):
        plain, archive, restored, size = (
            folder / "plain",
            folder / "a.bp",
            folder / "restored",
            copies * data.size,
        )
        with plain.open("wb") as file:
            file.write(
                safetensors_header.build([(safetensors_header.Tensor("w", "BF16", (size // 2,)), size)], None)
            )
            file.writelines([data] * copies)
        steps = [
            ["pack", plain, archive, "--force"],
            ["unpack", archive, restored, "--force"],
            ["verify", archive],
            ["info", archive],
        ]
        for arguments in [["--help"]] * (copies == 1) + steps:
            peaks = []
            seconds = harness.host(
                [lambda a=arguments, p=peaks: p.append(command(*a))], rounds=1, warm=copies == 1
            )
            run.add(command=arguments[0], bytes=size, seconds=seconds, peak_mb=max(peaks))
        if not filecmp.cmp(plain, restored, shallow=False):
            raise SystemExit("unpack returned wrong bits")


def main():
    run = harness.Run("files", __doc__)
    device = run.parse().device
    # Memory as the disk, so that the time to make a file durable does not hide the codec's.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if device == "cpu" else None) as folder:
        (on_cpu if device == "cpu" else on_gpu)(run, Path(folder))
    if device == "cpu" and run.wants("commands"):
        with tempfile.TemporaryDirectory() as folder:
            time_commands(run, Path(folder))
    run.save()


if __name__ == "__main__":
    main()
