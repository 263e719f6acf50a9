import re
from pathlib import Path

import pytest

from benchmarks import report
from tests.helpers import run_python

ROOT = Path(__file__).parent.parent


def test_the_benchmark_page_shows_the_saved_results():
    assert (ROOT / "docs/benchmarks.md").read_text("utf-8") == report.page()
    assert (ROOT / "README.md").read_text("utf-8") == report.readme()


@pytest.mark.parametrize(
    "page",
    [
        "README",
        "docs/lossless",
        "docs/checkpoints",
        "docs/quantization",
        "docs/quantized-checkpoints",
        "docs/linear",
        "docs/models",
        "docs/topk",
        "docs/kv",
        "docs/kv-ops",
        "docs/tiling",
        "docs/caches",
        "docs/transfer",
    ],
)
def test_python_examples_run(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"{page}.md").read_text("utf-8"), re.DOTALL)
    assert blocks
    run_python("import os, sys; os.chdir(sys.argv[1])\n" + "\n".join(blocks), tmp_path)
