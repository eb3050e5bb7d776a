"""The reward, the environment and the agent of the benchmark's jobs."""

from typing import Any

from run_job import post


def reward(completions: list[Any], **_: Any) -> list[float]:
    return [len(completion[0]["content"]) / 100 for completion in completions]


class Shop:
    def reset(self, **_: Any) -> None:
        pass

    def price(self, item: str) -> int:
        """Gives an item's price.

        Args:
            item: The item's name.
        """
        return len(item)


def agent(base_url: str, api_key: str, prompt: list[Any], turns: int, tokens: int) -> float:
    for _ in range(turns):
        body = {"messages": prompt, "max_tokens": tokens}
        answer = post(f"{base_url}/chat/completions", body, api_key)["choices"][0]["message"]
        prompt = [*prompt, answer, {"role": "user", "content": "Go on."}]
    return len(answer["content"]) / 100
