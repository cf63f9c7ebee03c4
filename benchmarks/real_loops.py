"""Runs training loops that others wrote, on stock and under `lightning-safe run`, and compares them.

git clone https://github.com/pytorch/examples
git clone https://github.com/Lightning-AI/pytorch-lightning
pip install accelerate gymnasium matplotlib scikit-learn tensorboard torchvision transformers
python benchmarks/real_loops.py --torch-examples examples --lightning pytorch-lightning [NAME ...]

The programs run unchanged on the CPU, with small made-up data. The weights are compared after every step of every
optimizer, and so are the bytes of the saved models and the printed text without its timings. It fails if any of them
differ, if a program fails, or if the record shows that no step was watched. Where a program has no optimizer or
trains in a child process, no steps are counted and the saved model is the proof.
"""

import argparse
import atexit
import hashlib
import json
import os
import random
import re
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

SAFE = ("-m", "lightning_safe")
TORCHRUN = "-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={}"
FABRIC_RUN = "-m lightning.fabric.cli --accelerator=cpu --strategy=ddp --devices=2 --main-port={}"
WORDS = "word_language_model/main.py --data data --epochs 4 --emsize 32 --nhid 32 --bptt 20"
PPO = "reinforcement_learning/train_{}.py --total-timesteps 2048 --update-epochs 4 --anneal-lr"
# Each has its checkout, its command, and what starts its ranks. Those without a checkout are functions of this file.
PROGRAMS = {
    "dcgan": ("torch_examples", "dcgan/main.py --dataset fake --niter 3 --ngf 4 --ndf 4 --manualSeed 1", ""),
    "actor-critic": ("torch_examples", "reinforcement_learning/actor_critic.py", ""),
    "reinforce": ("torch_examples", "reinforcement_learning/reinforce.py", ""),
    "words-lstm": ("torch_examples", f"{WORDS} --tied", ""),  # It has no optimizer, and changes the weights by hand.
    "words-transformer": ("torch_examples", f"{WORDS} --model Transformer --use-optimizer --lr 0.003", ""),
    "mnist": ("torch_examples", "mnist/main.py --epochs 4 --batch-size 16 --save-model", ""),
    "vae": ("torch_examples", "vae/main.py --epochs 4 --batch-size 16", ""),
    "sine-lbfgs": ("torch_examples", "time_sequence_prediction/train.py --steps 8", ""),
    "forward-forward": ("torch_examples", "mnist_forward_forward/main.py --epochs 40", ""),
    "hogwild": ("torch_examples", "mnist_hogwild/main.py --num-processes 1 --batch-size 32 --save_model", ""),
    "fabric-dcgan": ("lightning", "dcgan/train_fabric.py", ""),
    "fabric-images": ("lightning", "image_classifier/train_fabric.py --epochs 4 --batch-size 16 --save-model", ""),
    "fabric-images-2-ranks": ("lightning", "image_classifier/train_fabric.py --epochs 4 --batch-size 8", FABRIC_RUN),
    "fabric-words": ("lightning", "language_model/train.py", ""),
    "fabric-kfold": ("lightning", "kfold_cv/train_fabric.py --epochs 3 --folds 3 --batch-size 16", ""),
    "fabric-ppo": ("lightning", PPO.format("fabric"), ""),  # On two ranks it fails on stock.
    "ddp-ppo-2-ranks": ("lightning", PPO.format("torch"), TORCHRUN),
    "transformers": ("", "with_transformers", ""),
    "accelerate": ("", "with_accelerate", ""),
    "accelerate-2-ranks": ("", "with_accelerate", TORCHRUN),
}
# Timings, names of folders with the time in them, and process ids.
VARYING = r"(time:|ms/batch|_runtime':|_per_second':) *'?[\d.e+]+|logs/\S+|(?m:^\d+\t)"


def language_model():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    rows = (torch.randint(32, (224, 1)) + torch.arange(12)) % 32
    samples = [{"input_ids": row, "labels": row} for row in rows]
    return GPT2LMHeadModel(config), samples[:192], samples[192:]


def with_transformers():
    from transformers import Trainer, TrainingArguments

    model, samples, held_out = language_model()
    each_epoch = dict.fromkeys(["eval_strategy", "save_strategy", "logging_strategy"], "epoch")
    options = {"gradient_accumulation_steps": 2, "learning_rate": 3e-3, "warmup_steps": 4, "num_train_epochs": 4}
    arguments = TrainingArguments("saved", report_to="none", load_best_model_at_end=True, **each_epoch, **options)
    Trainer(model, arguments, train_dataset=samples, eval_dataset=held_out).train()


def with_accelerate():
    import torch
    from accelerate import Accelerator
    from torch.utils.data import DataLoader
    from transformers import get_linear_schedule_with_warmup

    accelerator, (model, samples, held_out) = Accelerator(cpu=True, gradient_accumulation_steps=2), language_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = get_linear_schedule_with_warmup(optimizer, 4, 96)
    parts = model, optimizer, schedule, DataLoader(samples, 4, shuffle=True), DataLoader(held_out, 4)
    model, optimizer, schedule, batches, held_out = accelerator.prepare(*parts)
    for _ in range(4):
        model.train()
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            accelerator.print(accelerator.gather(torch.stack([model(**batch).loss for batch in held_out])).mean())
        accelerator.save_state("saved")
    accelerator.end_training()


def pictures(mode, side, count, *_, train=True, transform, **__):
    """Stands in for a dataset of torchvision. Each picture is noise, with a bright band whose place is the label."""
    import numpy as np
    from PIL import Image

    pixels = np.random.default_rng(int(train)).integers(128, size=(count, side, side), dtype=np.uint8)
    for number, picture in enumerate(pixels):
        picture[4 + number % 10 * 2 :][:2] = 255
    return [(transform(Image.fromarray(one).convert(mode)), number % 10) for number, one in enumerate(pixels)]


def make_data(source):
    """Writes or substitutes the data that the program with this source text asks for."""
    import numpy as np
    import torch

    for folder in ("data", "results"):
        os.makedirs(folder, exist_ok=True)
    for name, count in {"train": 4000, "valid": 800, "test": 800, "wikitext-2": 8124}.items():
        Path(f"data/{name}.txt").write_text(" ".join(f"w{(n + random.randrange(2)) % 50}" for n in range(count)))
    if "torchvision" in source:
        from torchvision import datasets

        datasets.MNIST, datasets.CelebA = partial(pictures, "L", 28, 192), partial(pictures, "RGB", 64, 8)
    if "WikiText2" in source:
        from lightning.pytorch import demos

        demos.WikiText2 = partial(demos.WikiText2, block_size=2, download=False)
    if "reward_threshold" in source:
        import gymnasium

        gymnasium.spec("CartPole-v1").reward_threshold = 80  # The program goes on until it has reached this.
    if "traindata.pt" in source:
        torch.save(np.sin((np.arange(24) + np.random.randint(40, size=(12, 1))) / 4), "traindata.pt")
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"


def launch(program, *arguments):
    """Runs a program with fixed seeds, and digests the weights after each step. It keeps no model and no optimizer."""
    import numpy as np
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    digest, steps = hashlib.sha256(), []

    def after_step(optimizer, *_):
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            digest.update(weight.detach().numpy().tobytes())
        steps.append(digest.hexdigest())

    def stay_offline(event, details):
        if event == "socket.getaddrinfo" and details[0] not in (None, "localhost", "127.0.0.1"):
            raise SystemExit(f"the program tried to reach {details[0]}")

    sys.addaudithook(stay_offline)
    register_optimizer_step_post_hook(after_step)
    result = Path(f"rank-{os.environ.get('RANK', 0)}.json").absolute()
    os.dup2(os.open(result.with_suffix(".out"), os.O_WRONLY | os.O_CREAT), 1)  # The ranks' lines must not mix.
    atexit.register(lambda: result.write_text(json.dumps([steps, "lightning_safe" in sys.modules])))
    if "RANK" in os.environ:  # Even on stock, a rank aborts now and then if it exits right after a collective.
        atexit.register(time.sleep, 0.5)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    if program in globals():
        return globals()[program]()
    make_data(Path(program).read_text())
    sys.argv, sys.path[0] = [program, *arguments], os.path.dirname(program)
    runpy.run_path(program, run_name="__main__")


def run(command, ranks, is_safe):
    """Returns each rank's digests, those of the saved models, the printed texts, and the findings in full."""
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        ranks = ranks.format(probe.getsockname()[1]).split()
        probe.close()
        env = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
        env["LIGHTNING_SAFE_HOME"] = os.path.join(folder, "records")
        call = partial(subprocess.run, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
        done = call([sys.executable, *[*SAFE, "run"] * is_safe, *ranks, os.path.abspath(__file__), "launch", *command])
        if done.returncode:
            raise ChildProcessError(f"{' '.join(done.args)} failed:\n{done.stderr[-3000:]}")
        results = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("rank-*.json"))]
        if len(results) != (2 if ranks else 1) or any(has_us != is_safe for _, has_us in results):
            raise ChildProcessError("a rank left no result, or lightning_safe was on the wrong side")
        runs = json.loads(call([sys.executable, *SAFE, "report", "--json"]).stdout or "{}").get("runs", ())
        if is_safe != any(one["seconds"]["step"] for one in runs):
            raise ChildProcessError(f"only the record of the watched run must have steps: {runs}")
        models = [path for path in Path(folder).rglob("*") if re.search(r"(?<!data)\.(pth?|safetensors)$", path.name)]
        saved = {path.relative_to(folder): hashlib.sha256(path.read_bytes()).digest() for path in models}
        texts = [re.sub(VARYING, "", path.read_text()) for path in sorted(Path(folder).glob("rank-*.out"))]
    findings = re.findall(r"lightning-safe\[.*(?:\n +\S.*)*", done.stderr)
    return [steps for steps, _ in results], saved, texts, findings


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--torch-examples", type=Path, required=True, metavar="DIR")
    parser.add_argument("--lightning", type=lambda path: Path(path, "examples/fabric"), required=True, metavar="DIR")
    parser.add_argument("names", nargs="*", metavar="NAME", help=" ".join(PROGRAMS))
    options, notes, has_failed = parser.parse_args(), [], False
    print("| Program | Optimizer steps | Weights | Saved models | Output | Findings |\n" + "|---" * 6 + "|")
    for name in options.names or PROGRAMS:
        checkout, command, ranks = PROGRAMS[name]
        program, *arguments = command.split()
        command = [str(vars(options)[checkout].resolve() / program) if checkout else program, *arguments]
        try:
            (*stock, _), (*safe, findings) = run(command, ranks, False), run(command, ranks, True)
        except (ChildProcessError, subprocess.TimeoutExpired) as error:
            cells, findings, has_failed = ["FAILED", *"----"], [str(error)], True
        else:
            same = ["OTHER" if a != b else "the same" if any(a) else "-" for a, b in zip(stock, safe, strict=True)]
            cells = [len(safe[0][0]), *same, ", ".join(re.split(r"[][]", one)[1] for one in findings) or "none"]
            has_failed |= stock != safe
        print("|", " | ".join(map(str, [name, *cells])), "|", flush=True)
        notes += [f"\n{name}: {finding}" for finding in findings]
    print(*notes, sep="\n")
    sys.exit(has_failed)


if __name__ == "__main__":
    launch(*sys.argv[2:]) if sys.argv[1:2] == ["launch"] else main()
