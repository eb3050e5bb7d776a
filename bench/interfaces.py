"""Times each feature on a CPU, through the interface that users call. Prints a Markdown table.

Each has a small input and one ten times larger. The ratio is the baseline's time on the larger one
over Cohort's. The models have random weights and SmolLM2's tokenizer, which is downloaded.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from run_job import ENVIRONMENT, ROOT, use_cores

sys.path.insert(0, str(ROOT / "python/src"))

import datasets
import torch
import transformers
from features import commands, training
from features.inputs import Inputs


def main() -> None:
    features = {feature.key: feature for feature in training.FEATURES + commands.FEATURES}
    fastest = "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cohort", type=Path, default=ROOT / "build/cohort")
    add("--only", choices=features, nargs="+", default=list(features))
    add("--dtype", choices=["float32", "bfloat16"], default=fastest, help="of both sides")
    add("--threads", type=int, default=1, help="the cores that both sides may use")
    add("--without-baselines", action="store_true")
    add("--keep", type=Path, help="leave the models, jobs and outputs here, to profile them")
    args = parser.parse_args()
    use_cores(args.threads)
    torch.set_num_threads(args.threads)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(f"{args.dtype}, {args.threads} threads\n")
    print("| Seconds | Small | Large | Baseline | Ratio |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        ENVIRONMENT.update(CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
        ENVIRONMENT.update(COHORT_PYTHON=sys.executable, COHORT_CACHE_DIR=scratch)
        inputs = Inputs(Path(args.keep or scratch).resolve(), args.cohort.resolve(), args.dtype)
        inputs.folder.mkdir(parents=True, exist_ok=True)
        for feature in map(features.__getitem__, args.only):
            sizes = feature.small, 10 * feature.small
            small, large = (feature.measure(inputs, size) for size in sizes)
            cells = [feature.title.format("{:,}/{:,}".format(*sizes))]
            cells += [f"{small:.2f}", f"{large:.2f}"]
            if not args.without_baselines:
                other = feature.baseline(inputs, sizes[1])
                cells += [feature.baseline_name, f"{other / large:.1f}"]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
