import pytest
import safetensors.torch
import torch


@pytest.fixture
def tensors():
    return {
        "odd": torch.arange(7, dtype=torch.uint8),
        "weight": torch.randn(96, 576).bfloat16(),
        "half": torch.randn(3000).half(),
        "norm": torch.randn(40, 100),
        "ids": torch.arange(1000).view(10, 100),
        "mask": torch.rand(5000) < 0.5,
        "fp8": torch.randn(64, 64).to(torch.float8_e4m3fn),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(3, 0, dtype=torch.bfloat16),
        "../[b]odd/\x1b[0m name ✓": torch.ones(2),
    }


@pytest.fixture
def plain(tmp_path, tensors):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    return path
