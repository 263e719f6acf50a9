import re

from tests.helpers import run_python

COMMAND = "import bitpress.__main__"


def test_help_does_not_import_torch():
    code = f"import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); {COMMAND}"
    output = run_python(code, "--help")
    assert "demo" in output
    assert output.split()[-1] == "False"


def test_a_missing_model_is_replaced_and_labelled():
    output = run_python(COMMAND, "demo", "--model", "no/[such]model", HF_HUB_OFFLINE="1")
    assert "Cannot load no/[such]model" in output
    assert "RANDOM WEIGHTS" in output
    assert re.search(r"bits +identical\nspeed .* GB/s.*\nnext tokens +identical", output)


def test_a_model_from_a_folder(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from bitpress.cli.sample import random_model

    words = Tokenizer(
        models.WordLevel({f"w{i}": i for i in range(253)} | {"the": 253, "a": 254, "?": 255}, unk_token="?")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    random_model()[0].save_pretrained(tmp_path)
    output = run_python(COMMAND, "demo", "--model", tmp_path, HF_HUB_OFFLINE="1")
    assert "RANDOM" not in output
    assert float(re.search(r"ratio ([\d.]+)", output)[1]) > 1.35
    assert re.search(r"next tokens +identical", output)
