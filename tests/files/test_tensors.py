import pytest
import safetensors
import safetensors.torch
import torch

import bitpress as bp
from bitpress.files import index, reader, restore
from bitpress.files import safetensors_header as st
from bitpress.files.archive import Archive
from tests.files import forge
from tests.helpers import assert_same, random_bits
from tests.lossless.test_dense import keys


def assert_all_same(got, expected):
    assert got.keys() == expected.keys()
    for name, x in expected.items():
        assert_same(got[name], x)


def test_save_and_load(tmp_path, tensors, place, level):
    bp.save_file({name: x.to(place) for name, x in tensors.items()}, tmp_path / "a", {"k": "é"}, level=level)
    for device in {"cpu", place.type}:
        loaded = bp.load_file(str(tmp_path / "a"), device)
        assert_all_same(loaded, tensors)
        assert {x.device.type for x in loaded.values()} == {device}
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_saved_archive_unpacks_to_what_safetensors_reads(tmp_path):
    dtypes = [
        getattr(torch, name)
        for name, _ in st.DTYPES.values()
        if name and "fnuz" not in name and name != "bool"
    ]
    tensors = {str(dtype): random_bits(3 * 7, dtype).view(3, 7) for dtype in dtypes}
    bp.save_file(tensors, tmp_path / "a", {"format": "pt"})
    assert_all_same(bp.load_file(tmp_path / "a"), tensors)
    with (archive := Archive(tmp_path / "a")).file:
        plain = restore.unpack(archive, tmp_path / "b", False, lambda _: None)
    assert_all_same(safetensors.torch.load_file(plain), tensors)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load_file(tmp_path / "a")


def test_views_shared_memory_and_nothing(tmp_path):
    x = torch.nn.Parameter(torch.randn(70, 90))
    tensors = {
        "x": x,
        "tied": x,
        "t": x.t(),
        "column": x[:1, 3],
        "wide": x[0].expand(5, 90),
        "conj": torch.randn(4, dtype=torch.cfloat).conj(),
    }
    for content in (tensors, {}):
        bp.save_file(content, tmp_path / "a")
        assert_all_same(bp.load_file(tmp_path / "a"), content)


def test_large_tensors_are_cut_without_losing_their_channels(tmp_path, place):
    x = keys(20_001, 3, 64).bfloat16()
    tensors = {
        "keys": x,
        "noise": random_bits(5 << 20, torch.uint8),
        **{str(i): x[i : i + 9] for i in range(300)},
    }
    bp.save_file({"keys": x}, tmp_path / "a")
    assert x.nbytes / (tmp_path / "a").stat().st_size > 0.995 * bp.compress(x, "dense").ratio > 1.5
    bp.save_file(tensors, tmp_path / "a")
    assert_all_same(bp.load_file(tmp_path / "a", place), tensors)


def test_the_bytes_do_not_depend_on_the_thread_count(tmp_path, tensors):
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            bp.save_file(tensors | {"large": torch.arange(3e6).sin()}, tmp_path / str(threads))
    finally:
        torch.set_num_threads(before)
    same = (tmp_path / "1").read_bytes() == (tmp_path / "3").read_bytes()
    assert same


def test_one_tensor_is_read_without_the_rest(tmp_path, tensors, place):
    path = tmp_path / "a"
    bp.save_file(tensors, path, {"k": "v"})
    data = bytearray(path.read_bytes())
    for offset, _, part in forge.pieces(forge.split(bytes(data))[1]):
        data[offset] ^= part.get("name") != "norm"
    path.write_bytes(data)
    with bp.open_file(path, place) as file:
        assert (file.keys(), file.metadata()) == (sorted(tensors), {"k": "v"})
        assert (file.get_shape("weight"), file.get_dtype("weight")) == ((96, 576), torch.bfloat16)
        assert_same(file.get_tensor("norm"), tensors["norm"])
        with pytest.raises(bp.CorruptDataError, match=r"tensor 'weight' .* damaged"):
            file.get_tensor("weight")
        with pytest.raises(KeyError, match="no tensor 'bias'"):
            file.get_tensor("bias")
    with pytest.raises(ValueError, match="closed"):
        file.get_tensor("norm")


def test_loading_into_given_tensors(tmp_path, tensors, place):
    bp.save_file(tensors, tmp_path / "a")
    targets = {name: torch.empty_like(x, device=place) for name, x in tensors.items()}
    with bp.open_file(tmp_path / "a", place) as file:
        file.load_into(targets)
        for x in (targets["norm"][1:], targets["norm"].half(), targets["norm"].T.contiguous().T):
            with pytest.raises(ValueError, match="'norm' needs a contiguous"):
                file.load_into({"norm": x})
    assert_all_same(targets, tensors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int16], ids=str)
@pytest.mark.parametrize("shape", [(1531, 1536), (2000, 7, 160), (30_001, 3), (2_049,)], ids=str)
def test_any_rows_come_from_the_blocks_around_them(shape, dtype, level, tmp_path, monkeypatch):
    x = (torch.randn(shape) * 9).to(dtype)
    bp.save_file({"x": x}, tmp_path / "a.bp", level=level)
    monkeypatch.setattr(reader, "empty", lambda size, dtype, _: torch.full((size,), 0xA5, dtype=dtype))
    with bp.open_file(tmp_path / "a.bp") as file:
        for first in [0, len(x) - 1, len(x) - 70, *torch.randint(len(x), (12,)).tolist()]:
            rows = slice(first, first + 1 + first % 99)
            assert_same(file.get_slice("x")[rows], x[rows])


def test_slices(tmp_path, place):
    x, path = torch.randn(3000, 1000), tmp_path / "a"
    bp.save_file({"x": x}, path)
    with bp.open_file(path, place) as file:
        view = file.get_slice("x")
        assert (view.get_shape(), view.get_dtype()) == ([3000, 1000], "F32")
        for key in [
            slice(1040, 1060),
            slice(-5, None),
            slice(7, 2900, 9),
            slice(5, 5),
            4,
            (slice(9), slice(3, 8)),
            (..., 2),
        ]:
            assert_same(view[key], x[key])
            assert view[key].untyped_storage().nbytes() == x[key].nbytes
    data = bytearray(path.read_bytes())
    data[1000] ^= 1
    path.write_bytes(data)
    with bp.open_file(path, place) as file:
        assert_same(file.get_slice("x")[2000:], x[2000:])
        assert_same(file.get_slice("x")[-1, 5:], x[-1, 5:])
        with pytest.raises(IndexError, match="out of range"):
            file.get_slice("x")[3000]


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "message"),
    [
        ([torch.ones(1)], None, TypeError, "map names"),
        ({"x": [1]}, None, TypeError, r"tensors\['x'\] must be a torch.Tensor"),
        ({1: torch.ones(1)}, None, ValueError, "name must be a string"),
        ({"__metadata__": torch.ones(1)}, None, ValueError, "name must be a string"),
        ({"x": torch.ones(1, dtype=torch.complex128)}, None, TypeError, "cannot describe"),
        ({"x": torch.ones(1)}, {"step": 1}, TypeError, "strings to strings"),
        (dict.fromkeys(map(str, range(index.MAX_TENSORS + 1))), None, ValueError, "at most 500,000 tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_save_keeps_the_old_file(tmp_path, tensors, metadata, error, message):
    (tmp_path / "a").write_text("old")
    with pytest.raises(error, match=message):
        bp.save_file(tensors, tmp_path / "a", metadata)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_an_archive_cannot_take_the_name_of_plain_weights(plain, tensors):
    with pytest.raises(ValueError, match="plain weights"):
        bp.save_file(tensors, plain)
    assert_all_same(safetensors.torch.load_file(plain), tensors)


@pytest.mark.gpu
def test_saving_and_loading_follow_the_current_stream(tmp_path):
    x = torch.zeros(1 << 23, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        bp.save_file({str(i): x for i in range(8)} | {"x": x.normal_()}, tmp_path / "a")
        torch.cuda._sleep(200_000_000)
        assert all(torch.equal(loaded, x) for loaded in bp.load_file(tmp_path / "a", "cuda").values())
