"""Times Cohort's sampling on a CPU against OpenVINO GenAI's and llama.cpp's, in one run.

    python3 -m venv PEERS && PEERS/bin/pip install -r requirements/peers.txt
    micromamba create -p LLAMA -c conda-forge 'llama.cpp=*=cpu*'
    PEERS/bin/python bench/versus_samplers.py --llama-server LLAMA/bin/llama-server

All have weights, products and cache in one type. Cohort also applies an adapter, and in a rollout
records log-probs. The peers do neither, and get the fastest of their settings.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub
import tokenizers
import yaml
from run_job import ROOT, SMOLLM2, run, use_cores
from samplers import Answer, Rollout, llama_cpp_peer, openvino_peer

MESSAGE = "Write a long story about a lighthouse keeper."
ANSWER_TOKENS = 48


def converted(
    args: argparse.Namespace, dtype: str, name: str, convert: Callable[..., None]
) -> Path:
    """SmolLM2 in a peer's format, which is made once."""
    target: Path = args.cache / args.model.name / f"{dtype}-{name}"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            convert(args.model, dtype, Path(scratch) / name)
            (Path(scratch) / name).rename(target)
    return target


def llama_servers(args: argparse.Namespace) -> Iterator[llama_cpp_peer.Server]:
    for dtype, flags in llama_cpp_peer.settings(args.dtype):
        model = converted(args, dtype, "model.gguf", llama_cpp_peer.convert)
        yield llama_cpp_peer.Server(args.llama_server, model, dtype, args.threads, flags)


def write_adapter(model: Path, _: str, target: Path) -> None:
    """One of a job's default size that changes nothing yet, so that the answers can be compared."""
    import peft
    import transformers

    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    peft.get_peft_model(base, lora).save_pretrained(target)


def read_rollout(folder: Path, steps: int) -> Rollout:
    """From what `cohort bench --keep` wrote."""
    job = yaml.safe_load((folder / "job.yaml").read_text())
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "model/tokenizer.json"))
    with (folder / "rows.jsonl").open() as rows:
        prompts = [tokenizer.encode(json.loads(row)["prompt"]).ids for row in rows]
    size = job["prompts_per_step"]
    batches = [prompts[step * size : (step + 1) * size] for step in range(steps)]
    return Rollout(batches, job["num_generations"], job["max_completion_length"])


def show(name: str, figure: float, unit: str) -> float:
    print(f"  {name:<54}{figure:8.2f} {unit}", flush=True)
    return figure


def compare_rollouts(args: argparse.Namespace) -> None:
    print(f"The rollout of {args.workload}")
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--steps={args.steps}", "--warmup=1", f"--set=dtype={args.dtype}", "--json"]
        flags += [f"--threads={args.threads}", "--device=cpu", f"--keep={folder}"]
        result = json.loads(run(args.cohort, "bench", args.workload, *flags).stdout)
        rollout = read_rollout(Path(folder), 1 + args.steps)
    ours = show("Cohort", result["rollout_s"], "s")
    exported = converted(args, args.dtype, "openvino", openvino_peer.convert)
    seconds = openvino_peer.time_rollout(exported, args.dtype, args.threads, rollout)
    theirs = {"OpenVINO GenAI": show("OpenVINO GenAI", seconds, "s")}
    banned = llama_cpp_peer.partial_characters(args.model)
    theirs["llama.cpp"] = min(
        show(server.name, server.time_rollout(rollout, banned), "s")
        for server in llama_servers(args)
    )
    for name, seconds in theirs.items():
        print(f"Cohort's rollout is {seconds / ours:.2f} times as fast as that of {name}")


def cohort_chat(args: argparse.Namespace, adapter: Path) -> Answer:
    command = [args.cohort, "chat", adapter, MESSAGE, f"--max-tokens={ANSWER_TOKENS}"]
    command += [f"--dtype={args.dtype}", f"--threads={args.threads}", "--device=cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as chat:
        assert chat.stdout and chat.stderr
        text, times = b"", []
        while piece := os.read(chat.stdout.fileno(), 4096):
            text += piece
            times.append(time.perf_counter())
        log = chat.stderr.read().decode()
    if chat.returncode != 0 or "cut off" not in log:
        sys.exit(f"cohort chat did not give {ANSWER_TOKENS} tokens:\n{log}")
    return Answer(text.decode(), (ANSWER_TOKENS - 1) / (times[-1] - times[0]))


def compare_chats(args: argparse.Namespace) -> None:
    print(f"A greedy answer of {ANSWER_TOKENS} tokens")
    adapter = converted(args, "float32", "adapter", write_adapter)
    answers = {"cohort chat": [cohort_chat(args, adapter) for _ in range(3)]}
    for server in llama_servers(args):
        answers[server.name] = server.chat(MESSAGE, ANSWER_TOKENS, 3)
    ours, *theirs = (
        show(name, statistics.median(answer.tokens_per_s for answer in tries), "tokens/s")
        for name, tries in answers.items()
    )
    texts = [tries[0].text.strip() for tries in answers.values()]
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    print(f"  they agree on the first {len(shared)} of {len(texts[0])} characters")
    print(f"cohort chat is {ours / max(theirs):.2f} times as fast as llama.cpp")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workload", nargs="?", choices=["small", "small-long"], default="small")
    add("--cohort", type=Path, default=ROOT / "build/cohort")
    add("--llama-server", type=Path, default=shutil.which("llama-server"))
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--steps", type=int, default=1, help="rollouts to time, after one more")
    add("--only", choices=["rollout", "chat"])
    add("--cache", type=Path, default=Path.home() / ".cache/cohort-peers", help="converted models")
    args = parser.parse_args()
    if args.llama_server is None:
        parser.error("llama-server is not on the PATH: give --llama-server")
    use_cores(args.threads)
    files = ["*config.json", "tokenizer.json", "model.safetensors"]
    args.model = Path(huggingface_hub.snapshot_download(SMOLLM2, allow_patterns=files))
    print(f"{args.dtype}, {args.threads} threads")
    if args.only != "chat":
        compare_rollouts(args)
    if args.only != "rollout":
        compare_chats(args)


if __name__ == "__main__":
    main()
