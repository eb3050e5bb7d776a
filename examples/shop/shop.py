"""An environment as TRL takes it. Each row has a price of its own, which only the tool knows."""

from typing import Any


class Shop:
    def reset(self, item: str, answer: str, **_: Any) -> None:
        self._prices = {item: answer}

    def price(self, item: str) -> str:
        """Gives an item's price.

        Args:
            item: The item's name.
        """
        return self._prices[item]
