import re
import runpy
import sys

import pytest

from tests.support.programs import ROOT, run_commands

EXAMPLES = ROOT / "examples"


def example(name, *arguments):
    def program():
        sys.path.insert(0, str(EXAMPLES))
        sys.argv = [name, *map(str, arguments)]
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return program


def accuracy(outcome):
    outcome.healthy()
    return float(re.search(r"test accuracy: ([\d.]+)%", outcome.output)[1])


@pytest.mark.slow
def test_digits():
    assert accuracy(outcome := run_commands([EXAMPLES / "digits_ddp.py"])[0]) > 95
    assert ".00 of 361 digits" in outcome.output and "It is recommended" not in outcome.output
    assert "devices=1" not in outcome.output


def test_tutorial_autoencoder(cpu):
    finding = cpu.run(example("tutorial_autoencoder.py")).warned_with("legacy-argument")
    assert 'accelerator="cpu"' in finding and "enable_checkpointing=False" in finding


def test_from_data_parallel(cpu):
    cpu.run(example("from_data_parallel.py", "--before")).warned_with("data-parallel-inside")
    cpu.run_ranks(example("from_data_parallel.py"))[0].healthy()


def test_lightning_cli(cpu):
    outcome = cpu.run_ranks(example("lightning_cli.py", "fit", "--config", EXAMPLES / "lightning_cli.yaml"))[0]
    assert outcome.healthy() is None and "`max_epochs=2` reached" in outcome.output


def test_five_failures(cpu):
    outcome = cpu.run(example("five_failures.py"))
    assert outcome.code == 0
    assert outcome.ids == ["removed-argument", "deadlock", "label-out-of-range", "float64-batch", "linear-shape"]


def test_plain_loop(cpu):
    assert accuracy(cpu.run(example("plain_loop.py"))) > 85
    assert "plain_loop.py:" in cpu.run(example("plain_loop.py", "--mistake")).warned_with("gradients-not-cleared")


def test_fabric_loop(cpu):
    assert accuracy(cpu.run_ranks(example("fabric_loop.py"))[0]) > 85
    assert "fabric_loop.py:" in cpu.run_ranks(example("fabric_loop.py", "--mistake"))[0].stopped_with("deadlock")


def test_own_check(cpu):
    outcome = cpu.run(example("own_check.py"))
    assert (outcome.code, outcome.ids) == (0, ["raw-pixels"]) and outcome.output.count("trained for 4 steps") == 1


def save_tiny_roberta(folder):
    import tokenizers
    import transformers

    words = ["<s>", "<pad>", "<unk>", "The", "was", "film", "lovely"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>").save_pretrained(folder)
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    transformers.RobertaModel(transformers.RobertaConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)


def test_finetune_roberta(cpu):
    def program():
        save_tiny_roberta("tiny")
        example("finetune_roberta.py", "--model", "tiny")()
        example("finetune_roberta.py", "--model", "tiny", "--add-token")()

    outcome = cpu.run(program)
    assert "loss after 8 steps" in outcome.output and outcome.ids == ["token-out-of-range"]
    assert (
        "batch['input_ids'] holds the token 7, but model.roberta.embeddings.word_embeddings has 7 rows"
        in outcome.output
    )


@pytest.mark.xla
def test_xla_classifier(cpu):
    assert accuracy(cpu.run(example("xla_classifier.py"))) > 90


def test_kill_and_resume(cpu):
    outcome = cpu.run(example("kill_and_resume.py"))
    assert outcome.healthy() is None and "code -9" in outcome.output and "Identical weights: True" in outcome.output


def test_nan_origin_is_what_the_readme_shows(cpu):
    finding = cpu.run(example("nan_origin.py")).warned_with("non-finite-loss").replace(f"{ROOT}/", "")
    assert "\n".join(finding.splitlines()[:5]) in (ROOT / "README.md").read_text()


@pytest.mark.gpu
@pytest.mark.slow
def test_digits_on_a_gpu():
    outcome = run_commands([EXAMPLES / "digits_ddp.py"])[0]
    assert accuracy(outcome) > 90 and "used: True" in outcome.output


@pytest.mark.gpu
def test_the_autoencoder_and_roberta_on_a_gpu(real_gpus):
    def roberta():
        save_tiny_roberta("tiny")
        example("finetune_roberta.py", "--model", "tiny")()

    tutorial, finetuning = real_gpus.run(example("tutorial_autoencoder.py")), real_gpus.run(roberta)
    assert (tutorial.code, tutorial.ids, finetuning.code, finetuning.ids) == (0, ["legacy-argument"], 0, [])
    assert "used: True" in tutorial.output and "used: True" in finetuning.output
