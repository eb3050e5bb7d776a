"""Log-probs, losses and gradients by transformers, PEFT and TRL, to hold Cohort's against."""

import collections
import re
import types
import warnings

import peft
import torch
import transformers
from safetensors.torch import load_file

from support.tiny_models import load_reference

_VISION_IDS = ("image", "video", "vision_start", "vision_end", "boi", "eoi")


def decoder_modules(model):
    """The linear modules of the decoder's layers that Cohort adapts."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
        and re.match(r"model\.(language_model\.)?layers\.", name)
        and not name.endswith(("shared_expert_gate", "router.proj"))
    ]


def random_adapter(model, folder, size=0.05, **settings):
    """Saves a PEFT adapter that is not zero, and returns its folder."""
    base = load_reference(model)
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": decoder_modules(base), **settings}
    adapted = peft.get_peft_model(base, peft.LoraConfig(**settings))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=size)
    adapted.save_pretrained(folder)
    return folder


class Policy:
    """A checkpoint with an optional adapter, read one unpadded sample at a time."""

    def __init__(self, folder, adapter=None, dtype=torch.float32):
        self.model = load_reference(folder)
        config = self.model.config
        known = set(transformers.AutoTokenizer.from_pretrained(folder).get_vocab().values())
        self.image_id = None
        if hasattr(config, "vision_config"):
            known -= {getattr(config, f"{name}_token_id", None) for name in _VISION_IDS}
            self.image_id = config.image_token_id
        self.banned = torch.tensor(
            [i not in known for i in range(config.get_text_config().vocab_size)]
        )
        if adapter is not None:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", message=".*(missing|[Uu]nexpected).*")
                self.model = peft.PeftModel.from_pretrained(self.model, adapter, is_trainable=True)
        self.model.to(dtype).eval()

    def distributions(self, sample, temperature=1.0, pixels=None):
        """The log-softmax before each token of a line of completions.jsonl."""
        ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
        kinds = "mm_token_type_ids" if "image_grid_thw" in (pixels or {}) else "token_type_ids"
        images = {**pixels, kinds: (ids == self.image_id).int()} if pixels else {}
        logits = self.model(input_ids=ids, **images).logits[0, len(sample["prompt_ids"]) - 1 : -1]
        return (logits / temperature).masked_fill(self.banned, -torch.inf).log_softmax(-1)

    def logprobs(self, sample, temperature=1.0, pixels=None):
        targets = torch.tensor(sample["completion_ids"])[:, None]
        return self.distributions(sample, temperature, pixels).gather(1, targets)[:, 0]

    def gradient(self, loss):
        """By the names of a PEFT file, without their prefix."""
        factors = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        gradients = torch.autograd.grad(loss, list(factors.values()), retain_graph=True)
        names = (n.removeprefix("base_model.model.").replace(".default", "") for n in factors)
        return dict(zip(names, gradients, strict=True))


@torch.no_grad()
def largest_gap(policy, samples, temperature=1.0):
    """Between the sampler's recorded log-probs and the policy's."""
    assert samples
    return max(
        (policy.logprobs(sample, temperature) - torch.tensor(sample["logprobs"])).abs().max().item()
        for sample in samples
    )


# With these, Adam's first moment is the last raw gradient.
KEEP_GRADIENT = {"adam_beta1": 0, "max_grad_norm": 0, "save_steps": 1}
# For runs whose batches, and so whose rounding, depend on timing. At the default of 1e-8, Adam
# turns the rounding of a gradient near 0 into a step of up to the learning rate.
STEADY_ADAM = {"adam_epsilon": 1e-5}


def saved_gradient(checkpoint):
    tensors = load_file(checkpoint / "optimizer.safetensors")
    return {n.removeprefix("exp_avg."): t for n, t in tensors.items() if n.startswith("exp_avg.")}


def saved_adapter(folder):
    return load_file(folder / "adapter_model.safetensors")


def relative_error(ours, theirs):
    """Of two sets of named tensors, each taken as one vector."""
    assert ours.keys() == theirs.keys()
    a, b = (torch.cat([side[name].double().flatten() for name in ours]) for side in (ours, theirs))
    assert b.norm() > 0
    return ((a - b).norm() / b.norm()).item()


def moment_error(*runs):
    """Of Adam's first moments in two runs' last checkpoints."""
    return relative_error(*(saved_gradient(run.checkpoint(run.checkpoints[-1])) for run in runs))


def advantages(samples, scale="group"):
    rewards = torch.tensor([sample["reward"] for sample in samples], dtype=torch.float64)
    groups = rewards.view(-1, max(sample["sample"] for sample in samples) + 1)
    spread = {"group": groups.std(1, keepdim=True) + 1e-4, "batch": rewards.std() + 1e-4, "none": 1}
    return ((groups - groups.mean(1, keepdim=True)) / spread[scale]).flatten()


class Step:
    """One step's samples as padded float64 tensors, with the job's settings."""

    def __init__(self, samples, job, logprobs, first_pass=None, reference=None):
        def pad(rows):
            rows = [torch.as_tensor(row, dtype=torch.float64) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

        self.job = job
        self.kind = job.get("loss_type", "dapo")
        self.high = job.get("epsilon_high", 5 if self.kind == "cispo" else job.get("epsilon", 0.2))
        self.logprobs = pad(logprobs)
        self.reference = None if reference is None else pad(reference).detach()
        self.advantages = advantages(samples, job.get("scale_rewards", "group"))[:, None]
        masked = job.get("mask_truncated_completions")
        self.mask = pad([[not (masked and s["truncated"])] * len(s["logprobs"]) for s in samples])
        self.baseline = self.sampler = sampler = pad([sample["logprobs"] for sample in samples])
        self.correction = torch.ones_like(sampler)
        if job.get("ratio_baseline") == "learner":
            self.baseline = pad(first_pass or logprobs).detach()
            self.correction = (
                (self.baseline - sampler).exp().clamp(max=job.get("importance_cap", 2))
            )

    def loss(self):
        """The formulas of docs/algorithm.md, left to autograd."""
        job, mask, gain = self.job, self.mask, self.advantages
        lengths = mask.sum(1, keepdim=True).clamp(min=1)
        log_ratio = self.logprobs - self.baseline
        if job.get("importance_sampling_level") == "sequence":
            log_ratio = (log_ratio * mask).sum(1, keepdim=True) / lengths
        ratio = log_ratio.exp()
        if self.kind == "cispo":
            terms = -ratio.clamp(max=self.high).detach() * gain * self.logprobs
        elif self.kind == "sapo":
            tau = torch.where(gain > 0, 1.0, 1.05).double()
            terms = -4 / tau * torch.sigmoid(tau * (ratio - 1)) * gain
        else:
            clipped = ratio.clamp(1 - job.get("epsilon", 0.2), 1 + self.high)
            terms = -torch.minimum(
                ratio.clamp(max=job.get("delta", torch.inf)) * gain, clipped * gain
            )
        terms = terms * self.correction
        if job.get("beta"):
            x = self.reference - self.logprobs
            by_token = (self.logprobs - self.baseline).exp()
            weight = by_token if job.get("use_bias_correction_kl") else 1
            terms = terms + job["beta"] * (x.exp() - x - 1) * weight
        if self.kind in ("grpo", "sapo"):
            return (terms * mask / lengths).sum() / len(mask)
        if self.kind == "dr_grpo":
            return (terms * mask).sum() / (len(mask) * job["max_completion_length"])
        return (terms * mask).sum() / mask.sum()

    def trl_loss(self):
        """GRPOTrainer's own loss, given these tensors in place of a model's."""
        from trl import GRPOTrainer

        job, space = self.job, types.SimpleNamespace
        trainer = space(
            _get_per_token_logps_and_entropies=lambda *_, **__: (self.logprobs, self.mask, None),
            _metrics={"train": collections.defaultdict(list)},
            _entropy_bonus_enabled=False,
            accelerator=space(
                device="cpu", num_processes=1, gather=lambda x: x, reduce=lambda x, **_: x
            ),
            args=space(
                delta=job.get("delta"),
                sapo_temperature_pos=1.0,
                sapo_temperature_neg=1.05,
                steps_per_generation=1,
                use_bias_correction_kl=job.get("use_bias_correction_kl", False),
            ),
            aux_loss_enabled=False,
            beta=job.get("beta", 0),
            current_gradient_accumulation_steps=1,
            epsilon_high=self.high,
            epsilon_low=job.get("epsilon", 0.2),
            importance_sampling_level=job.get("importance_sampling_level", "token"),
            loss_type=self.kind,
            max_completion_length=job["max_completion_length"],
            model=space(training=True),
            off_policy_mask_threshold=None,
            top_entropy_quantile=1.0,
            use_vllm=True,
            vllm_importance_sampling_clip_max=job.get("importance_cap", 2),
            vllm_importance_sampling_clip_min=None,
            vllm_importance_sampling_correction=job.get("ratio_baseline") == "learner",
            vllm_importance_sampling_mode="token_truncate",
        )
        inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids"], self.mask) | {
            "completion_mask": self.mask,
            "advantages": self.advantages,
            "old_per_token_logps": self.baseline,
            "ref_per_token_logps": self.reference,
            "sampling_per_token_logps": self.sampler,
            "num_items_in_batch": self.mask.sum(),
        }
        return GRPOTrainer._compute_loss(trainer, None, inputs)
