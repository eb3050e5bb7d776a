"""OpenVINO GenAI's continuous batching, which computes a prompt once for all its samples."""

import sys
from pathlib import Path

import numpy

from samplers import Prompts, Rollout

# OpenVINO and NNCF report their use to Intel, unless this import fails. So they are imported later.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

TYPES = {"float32": "f32", "bfloat16": "bf16"}


def convert(model: Path, dtype: str, target: Path) -> None:
    import torch
    from optimum.exporters.openvino import main_export

    main_export(
        str(model),
        target,
        task="text-generation-with-past",
        convert_tokenizer=True,
        model_loading_kwargs={"torch_dtype": getattr(torch, dtype)},
    )


def time_rollout(folder: Path, dtype: str, threads: int, rollout: Rollout) -> float:
    import openvino
    import openvino_genai

    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 2  # GB, so that the cache never has to grow.
    scheduler.max_num_batched_tokens = sum(map(len, rollout.steps[0]))
    properties = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": TYPES[dtype],
        "KV_CACHE_PRECISION": TYPES[dtype],  # The default is 8 bits.
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    config = openvino_genai.GenerationConfig(
        do_sample=True,
        temperature=1.0,
        num_return_sequences=rollout.samples,
        max_new_tokens=rollout.tokens,
        ignore_eos=True,
    )

    def sample(prompts: Prompts) -> list[list[int]]:
        inputs = [openvino.Tensor(numpy.array([ids], dtype=numpy.int64)) for ids in prompts]
        results = pipeline.generate(inputs, [config] * len(inputs))
        return [ids for result in results for ids in result.m_generation_ids]

    return rollout.median_seconds(sample)
