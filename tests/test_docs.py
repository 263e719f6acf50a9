"""Runs each page's Python and shell blocks in order, in a process and a folder of the page's own."""

import argparse
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import tomllib
import traceback
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks import report
from tests.helpers import clean_environment

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
INERT = ("", "json", "text")  # layouts and output


def blocks(page):
    """Each block that runs: its language, the number of its first line, and its text."""
    text = (ROOT / page).read_text("utf-8")
    return [
        (found[2], text.count("\n", 0, found.start(3)) + 1, re.sub(f"(?m)^{found[1]}", "", found[3]))
        for found in FENCE.finditer(text)
        if found[2] not in INERT
    ]


ALL_PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
PAGES = [page for page in ALL_PAGES if blocks(page)]


def commands(text):
    """The words of each command, which a quotation or a backslash continues on the next line."""
    pending = ""
    for line in text.replace("\\\n", "").splitlines(keepends=True):
        pending += line
        try:
            words = shlex.split(pending, comments=True)
        except ValueError:
            continue
        pending = ""
        if words:
            yield words
    assert not pending, f"unclosed quotation in {pending}"


def make_placeholders(text):
    if "path/to/model" in text and not Path("path/to/model").exists():
        import_module("tests.hf.models").make("llama").save_pretrained("path/to/model")
    if "path/to/gptq-model" in text:
        saving = import_module("tests.quant.saving")
        Path("path/to").mkdir(parents=True, exist_ok=True)
        saving.save(Path("path/to/gptq-model"), *saving.example("gptq")[:2])


def run_bitpress(arguments):
    module, name = PROJECT["scripts"]["bitpress"].split(":")
    with pytest.raises(SystemExit) as end:
        getattr(import_module(module), name)(arguments, "bitpress")
    assert not end.value.code, end.value.code


def run_lmcache(arguments):
    """LMCache's own command, with a storage manager in place of the server that would listen for ever."""
    os.environ["LMCACHE_TRACK_USAGE"] = "false"
    from lmcache.cli.main import main
    from lmcache.v1.distributed.storage_manager import StorageManager

    # A folder and a pool that suit a test.
    at = arguments.index("--l2-adapter") + 1
    arguments[at] = arguments[at].replace(json.loads(arguments[at])["adapter_params"]["base_path"], "chunks")
    server = mock.Mock()
    with mock.patch.dict(sys.modules, {"lmcache.v1.multiprocess.http_server": server}):
        main([*arguments, "--l1-size-gb=0.01", "--no-l1-use-lazy"])
    with closing(StorageManager(server.run_http_server.call_args.kwargs["storage_manager_config"])):
        assert Path("chunks").is_dir()


def check_script(script):
    """Scripts set up .venv, and one of them runs these tests."""
    assert os.access(ROOT / script, os.X_OK)
    subprocess.run(["sh", "-n", ROOT / script], check=True)


def check_install(target):
    """bitpress is on no index, so it is installed by path."""
    found = re.fullmatch(r"\.(?:\[(.+)\])?", target)
    assert found
    assert not found[1] or set(found[1].split(",")) <= set(PROJECT["optional-dependencies"])


def check_benchmark(module, arguments):
    """Benchmarks take minutes, so they stop once their arguments are parsed."""

    def parse(parser):
        real_parse(parser, arguments)
        raise SystemExit(0)

    path, real_parse = ROOT / module.replace(".", "/"), argparse.ArgumentParser.parse_args
    path = path / "__main__.py" if path.is_dir() else path.with_suffix(".py")
    assert '__name__ == "__main__"' in path.read_text("utf-8")
    if not arguments:  # it may have no parser to stop at
        runpy.run_path(str(path))
        return
    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse), pytest.raises(SystemExit) as end:
        runpy.run_path(str(path), run_name="__main__")
    assert end.value.code == 0


def run_command(words):
    print("$", shlex.join(words), flush=True)
    match words:
        case ["bitpress", *arguments]:
            run_bitpress(arguments)
        case ["lmcache", "server", *_]:
            run_lmcache(words[1:])
        case ["scripts/demo", *arguments]:
            check_script(words[0])
            run_bitpress(["demo", *arguments])
        case ["scripts/test" | "scripts/setup" | ".ci/run", *_]:
            check_script(words[0])
        case ["pip", "install", target] | ["pip", "install", "-e", target]:
            check_install(target)
        case ["python", "-m", module, *arguments] if module.startswith("benchmarks."):
            check_benchmark(module, arguments)
        case _:
            raise AssertionError(f"{__file__} has no way to run or check: {shlex.join(words)}")


def run_page(page):
    names = {"__name__": "__main__"}
    for language, line, text in blocks(page):
        assert language in ("python", "sh"), f"{page}:{line} is in a language that no test runs: {language}"
        make_placeholders(text)
        if language == "python":
            exec(compile("\n" * (line - 1) + text, ROOT / page, "exec"), names)
        else:
            for words in commands(text):
                run_command(words)


def serve(*modules):
    """Forks for each page that it is sent, because imports take longer than most pages."""
    for module in modules:
        with suppress(ModuleNotFoundError):
            import_module(module)
    for request in sys.stdin:
        page, folder = json.loads(request)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        os.chdir(folder)
        for stream in (1, 2):
            os.dup2(os.open("output.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        signal.alarm(500)
        try:
            run_page(page)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        break
    os._exit(0)


@pytest.fixture(scope="module")
def server():
    # transformers may start CUDA, which then does not work after a fork.
    modules = ["numba"] if torch.cuda.is_available() else ["numba", "transformers.modeling_utils"]
    code = f"import sys; sys.path[:0] = [{str(ROOT)!r}]; import tests.test_docs as t; t.serve(*{modules})"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", code], env=clean_environment(), **pipes) as process:
        yield process


@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, server, tmp_path):
    print(json.dumps([page, str(tmp_path)]), file=server.stdin, flush=True)
    assert server.stdout.readline() == "0\n", (tmp_path / "output.log").read_text("utf-8")


def test_every_block_is_found():
    assert "README.md" in PAGES
    for page in ALL_PAGES:
        text = (ROOT / page).read_text("utf-8")
        assert 2 * len(FENCE.findall(text)) == len(re.findall("```|~~~", text)), page


def test_the_benchmark_page_shows_the_saved_results():
    assert (ROOT / "docs/benchmarks.md").read_text("utf-8") == report.page()
