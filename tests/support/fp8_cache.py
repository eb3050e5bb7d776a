"""The FP8 cache that docs/memory.md describes, as attention for transformers."""

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def _through_fp8(x, block, weights):
    power = (x.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    scales = power * torch.arange(16, 32).view(-1, 1, 1, 1, 1) / 16
    tried = ((x / scales).to(torch.float8_e4m3fn).float() * scales).unflatten(-1, (-1, block))
    errors = ((tried.flatten(-2) - x) ** 2 * weights).unflatten(-1, (-1, block))
    best = errors.sum(-1, keepdim=True).argmin(0, keepdim=True)
    return tried.take_along_dim(best, 0)[0].flatten(-2)


@torch.no_grad()
def logprobs_from_fp8(policy, sample):
    """A prefill sees exact keys and values. It ends before the prompt's last token."""
    prefilled = len(sample["prompt_ids"]) - 1

    def attend(module, q, k, v, _mask, **options):
        weights = (q**2).unflatten(1, (k.size(1), -1)).sum(2)
        cached = _through_fp8(k, 8, weights), _through_fp8(v, 16, 1)
        exact, rounded = (
            sdpa_attention_forward(module, q, *pair, None, **options)[0]
            for pair in ((k, v), cached)
        )
        return torch.cat([exact[:, :prefilled], rounded[:, prefilled:]], 1), None

    transformers.AttentionInterface.register("fp8_cache", attend)
    before = policy.model.config._attn_implementation
    policy.model.set_attn_implementation("fp8_cache")
    try:
        return policy.logprobs(sample)
    finally:
        policy.model.set_attn_implementation(before)


def check_sampler(policy, samples):
    """Near a tie two sides may round apart, and all later tokens then differ a little."""
    drawn = torch.tensor([x for sample in samples for x in sample["logprobs"]])
    exact = torch.cat([policy.logprobs(sample).detach() for sample in samples])
    rounded = torch.cat([logprobs_from_fp8(policy, sample) for sample in samples])
    assert (drawn - rounded).abs().median() < 1e-4 < 1e-3 < (drawn - exact).abs().median()
