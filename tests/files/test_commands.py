import json
import os
import shutil
import signal

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

import bitpress as bp
from bitpress.cli import app
from tests.files.forge import contents
from tests.files.test_tensors import assert_all_same
from tests.helpers import raw, run_python


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def fails(*arguments):
    """The one line that a failing command prints."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 1
    (line,) = result.output.splitlines()
    assert line.startswith("error: ")
    return line


@pytest.fixture
def model(tmp_path, tensors):
    folder = tmp_path / "model"
    (folder / "vae/empty").mkdir(parents=True)
    items = list(tensors.items())
    safetensors.torch.save_file(
        dict(items[:3]), folder / "model-00001-of-00002.safetensors", {"format": "pt"}
    )
    safetensors.torch.save_file(dict(items[3:]), folder / "model-00002-of-00002.SafeTensors")
    safetensors.torch.save_file({"weight": torch.ones(3)}, folder / "vae/model.safetensors")
    (folder / "config.json").write_bytes(b'\xef\xbb\xbf{"a": 1}\r\n' * 500)
    (folder / ".empty").touch()
    (folder / "vae").chmod(0o700)
    (folder / "._model.safetensors").write_bytes(b"\0\5\26\7")
    (folder / "training_args.bin").write_bytes(b"\x80\x02cos\nabort\n)R.")
    (folder / "run é.sh").touch(0o755)
    return folder


def test_a_file_comes_back_byte_for_byte(tmp_path, plain, tensors, level):
    before = plain.read_bytes()
    assert "ratio 1." in run("pack", plain, tmp_path / "a.bp", "--level", level)
    assert "intact" in run("verify", tmp_path / "a.bp")
    run("unpack", tmp_path / "a.bp", tmp_path / "b")
    run("unpack", tmp_path / "a.bp", f"{tmp_path}/out/")
    assert (
        (tmp_path / "b").read_bytes()
        == (tmp_path / "out" / plain.name).read_bytes()
        == plain.read_bytes()
        == before
    )
    assert_all_same(bp.load_file(tmp_path / "a.bp"), tensors)


def test_unaligned_tensors_gaps_and_unknown_dtypes(tmp_path):
    tensors = {
        "u": torch.arange(3, dtype=torch.uint8),
        "b": torch.randn(4099).bfloat16(),
        "f": torch.randn(2500),
        "i": torch.arange(9),
        "t": torch.ones(3).bool(),
    }
    header, data = {}, b""
    for (name, x), dtype in zip(tensors.items(), ["U8", "BF16", "F32", "I64", "BOOL"], strict=True):
        header[name] = {
            "data_offsets": [len(data), len(data) + x.nbytes],
            "shape": list(x.shape),
            "dtype": dtype,
        }
        data += raw(x) + b"gap" * (name == "f")
    header["new"] = {"dtype": "F3", "shape": [8], "data_offsets": [len(data), len(data) + 3]}
    text = json.dumps(dict(reversed(header.items())), indent=1).encode()
    whole = len(text).to_bytes(8, "little") + text + data + b"abc" + b"trailer"
    (tmp_path / "in").write_bytes(whole)
    run("pack", tmp_path / "in", tmp_path / "a.bp")
    run("unpack", tmp_path / "a.bp", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == whole
    with bp.open_file(tmp_path / "a.bp") as file:
        assert_all_same({name: file.get_tensor(name) for name in tensors}, tensors)
        with pytest.raises(ValueError, match="'F3', which torch lacks"):
            file.get_tensor("new")


def test_a_folder_comes_back_whole(tmp_path, model, tensors):
    before = contents(model)
    run("pack", model, tmp_path / "a.bp")
    run("unpack", tmp_path / "a.bp", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(model) == before
    assert (tmp_path / "out/vae").stat().st_mode & 0o777 == 0o700
    assert os.access(tmp_path / "out/run é.sh", os.X_OK)
    assert_all_same(bp.load_file(tmp_path / "a.bp"), tensors)
    for member in ("vae", "vae/", "vae/model.safetensors"):
        assert_all_same(bp.load_file(tmp_path / "a.bp", member=member), {"weight": torch.ones(3)})
    with pytest.raises(ValueError, match=r"has tensors in \['\.', 'vae'\]"):
        bp.load_file(tmp_path / "a.bp", member="unet")


def test_two_variants_of_a_model_must_be_told_apart(tmp_path, model):
    shutil.copy(model / "vae/model.safetensors", model / "vae/model.fp16.safetensors")
    run("pack", model, tmp_path / "a.bp")
    with pytest.raises(ValueError, match="both hold 'weight'; choose with member="):
        bp.load_file(tmp_path / "a.bp", member="vae")


@pytest.fixture
def hub(tmp_path, plain):
    """A Hugging Face cache that holds org/name."""
    repository, commit = tmp_path / "hub/models--org--name", "c" * 40
    for folder in ("blobs", "refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for number, (name, data) in enumerate(
        {plain.name: plain.read_bytes(), "config.json": b"{}", "pytorch_model.bin": b"x"}.items()
    ):
        (repository / f"blobs/{number}").write_bytes(data)
        (repository / "snapshots" / commit / name).symlink_to(f"../../blobs/{number}")
    return repository, repository / "snapshots" / commit


def test_links_are_packed_as_what_they_point_to_and_once(tmp_path, hub, plain, tensors):
    for number, folder in enumerate(hub):
        run("pack", folder, tmp_path / f"{number}.bp")
        run("unpack", tmp_path / f"{number}.bp", tmp_path / str(number))
        assert contents(tmp_path / str(number)) == contents(folder)
        assert not any(path.is_symlink() for path in (tmp_path / str(number)).rglob("*"))
        assert (tmp_path / f"{number}.bp").stat().st_size < 0.8 * plain.stat().st_size
        assert_all_same(bp.load_file(tmp_path / f"{number}.bp"), tensors)


@pytest.fixture
def offline(tmp_path, hub, monkeypatch):
    """The snapshot of org/name, in a cache that is all the hub's client may use."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return hub[1]


def test_a_hub_name(tmp_path, offline):
    (offline / "head").mkdir()
    for name in ("config.json", "pytorch_model.bin"):
        (offline / "head" / name).write_text("{}")
    run("pack", "org/name", tmp_path / "a.bp")
    names = {file["name"] for file in json.loads(run("info", tmp_path / "a.bp", "--json"))["files"]}
    assert names == {"model.safetensors", "config.json", "head/config.json", "head/pytorch_model.bin"}
    assert "'org/other' is no file or folder here" in fails("pack", "org/other", tmp_path / "b.bp")


def test_a_download_that_lacks_a_shard(tmp_path, offline):
    shards = {"weight_map": {"a": "model.safetensors", "b": "second.safetensors"}}
    (offline / "model.safetensors.index.json").write_text(json.dumps(shards))
    assert "lacks second.safetensors" in fails("pack", "org/name", tmp_path / "a.bp")


@pytest.mark.parametrize("text", ["{", "[]", '{"weight_map": []}', '{"weight_map": {"a": {}}}'])
def test_a_download_with_a_damaged_shard_list(tmp_path, offline, text):
    (offline / "model.safetensors.index.json").write_text(text)
    assert "org/name: model.safetensors.index.json" in fails("pack", "org/name", tmp_path / "a.bp")


def test_info(tmp_path, plain, tensors):
    run("pack", plain, tmp_path / "a.bp")
    summary = json.loads(run("info", tmp_path / "a.bp", "--json"))
    assert (summary["bytes"], summary["stored_bytes"]) == (
        plain.stat().st_size,
        (tmp_path / "a.bp").stat().st_size,
    )
    assert {t["name"]: (t["shape"], t["bytes"]) for t in summary["tensors"]} == {
        name: (list(x.shape), x.nbytes) for name, x in tensors.items()
    }
    assert 1.45 < next(entry for entry in summary["dtypes"] if entry["name"] == "BF16")["ratio"] < 1.52
    text = run("info", tmp_path / "a.bp", "--tensors")
    assert "BF16, 2 tensors" in text
    assert r"../[b]odd/\x1b[0m name ✓  F32 [2]" in text
    code = """
        import atexit, sys
        atexit.register(lambda: print({"torch", "numpy"} & set(sys.modules)))
        import bitpress.__main__
    """
    assert run_python(code, "info", tmp_path / "a.bp").endswith("set()\n")


def test_nothing_is_replaced_without_force(tmp_path, model, plain):
    archive, out = tmp_path / "a.bp", tmp_path / "out"
    archive.write_text("old")
    assert "--force" in fails("pack", model, archive)
    assert archive.read_text() == "old"
    run("pack", model, archive, "--force")
    out.mkdir()
    (out / "config.json").write_text("old")
    (out / "notes").write_text("mine")
    assert "--force" in fails("unpack", archive, out)
    assert contents(out) == {"config.json": b"old", "notes": b"mine"}
    run("unpack", archive, out, "--force")
    assert contents(out) == contents(model) | {"notes": b"mine"}
    assert "is a file" in fails("unpack", archive, plain, "--force")


def test_force_never_replaces_a_source_or_follows_a_link(tmp_path, model, plain):
    before, archive = contents(model), tmp_path / "a.bp"
    assert "being packed" in fails("pack", model, model / "config.json", "--force")
    assert "plain weights" in fails("pack", plain, plain, "--force")
    run("pack", plain, archive)
    assert "being unpacked" in fails("unpack", archive, archive, "--force")
    run("pack", model, archive, "--force")
    for folder in ("out", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "out/vae").symlink_to(tmp_path / "elsewhere")
    assert "is a link" in fails("unpack", archive, tmp_path / "out", "--force")
    assert contents(tmp_path / "elsewhere") == {}
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["vae"]
    assert contents(model) == before


def test_private_files_stay_private(tmp_path, plain):
    plain.chmod(0o600)
    run("pack", plain, tmp_path / "a.bp")
    run("unpack", tmp_path / "a.bp", tmp_path / "b")
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("a.bp", "b")] == [0o600, 0o600]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: (m / "lost").symlink_to("nowhere"), "lost: is a broken symbolic link"),
        (lambda m: (m / "vae/up").symlink_to(".."), "folder that contains it"),
        (lambda m: os.mkfifo(m / "pipe"), "pipe"),
        (lambda m: os.truncate(m / "vae/model.safetensors", 70), "cut short"),
        (
            lambda m: (m / "a.safetensors").write_text("version https://git-lfs.github.com/spec/v1"),
            "git lfs pull",
        ),
        (lambda m: (m / "a.safetensors").write_bytes(b"\xff" * 8 + b"{}"), "at most 100,000,000 bytes"),
        (lambda m: (m / "a\n.safetensors").touch(), r"a\n.safetensors is not a safetensors file"),
        (lambda m: torch.save({}, m / "a.safetensors"), "pickled"),
        (lambda m: [path.unlink() for path in m.rglob("model*ensors")], "no .safetensors file"),
    ],
)
def test_bad_sources(tmp_path, model, spoil, message):
    spoil(model)
    assert message in fails("pack", model, tmp_path / "a.bp")
    assert list(tmp_path.iterdir()) == [model]


def test_wrong_paths(tmp_path, plain):
    assert "no such file" in fails("pack", tmp_path / "missing", tmp_path / "a.bp")
    assert "no such folder" in fails("pack", plain, tmp_path / "missing/a.bp")
    assert "is a folder" in fails("pack", plain, tmp_path, "--force")
    assert "plain safetensors" in fails("verify", plain)
    assert "No such file" in fails("info", tmp_path / "missing")
    run("pack", plain, tmp_path / "a.bp")
    assert "packed already" in fails("pack", tmp_path / "a.bp", tmp_path / "b.bp")


def test_a_damaged_archive_leaves_no_output(tmp_path, model):
    run("pack", model, tmp_path / "a.bp")
    data = bytearray((tmp_path / "a.bp").read_bytes())
    data[30_000] ^= 1
    (tmp_path / "a.bp").write_bytes(data)
    for command in (["verify", tmp_path / "a.bp"], ["unpack", tmp_path / "a.bp", tmp_path / "out"]):
        assert "tensor 'weight' of 'model-00001-of-00002.safetensors' is damaged" in fails(*command)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.bp", "model"]


@pytest.mark.parametrize("mishap", ["full", signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=str)
def test_a_full_disk_or_a_kill_leaves_nothing_that_looks_whole(tmp_path, model, mishap):
    run("pack", model, tmp_path / "a.bp")
    run("verify", tmp_path / "a.bp")  # compiles here, where the cache can be written
    code = """
        import contextlib, os, resource, signal, sys
        import bitpress.cli, bitpress.files.restore, bitpress.files.writer
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        mishap, model, archive, out = sys.argv[1:]

        @contextlib.contextmanager
        def progress(*_):
            yield lambda size: size > 50_000 and os.kill(os.getpid(), int(mishap))

        for command in (["pack", model, out], ["unpack", archive, out]):
            if os.fork() == 0:
                if mishap == "full":
                    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
                else:
                    bitpress.cli.progress = progress
                bitpress.cli.app(command)
            print(os.wait()[1] != 0, flush=True)
    """
    assert run_python(code, mishap, model, tmp_path / "a.bp", tmp_path / "out").split() == ["True", "True"]
    left = [path for path in tmp_path.iterdir() if path.name not in ("model", "a.bp")]
    assert len(left) == (2 if mishap == signal.SIGKILL else 0)
    for path in left:
        assert path.name.endswith(".partial")
        assert fails("info", path)
