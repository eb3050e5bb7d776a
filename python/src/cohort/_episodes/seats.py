"""The threads that episodes are played on. An environment stays on the one that made it."""

import gc
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any

from cohort._episodes.agents import AgentEpisode
from cohort._episodes.environments import EnvironmentPlayer

Player = AgentEpisode | EnvironmentPlayer


class Seat:
    def __init__(self, make_player: Callable[[], Player]) -> None:
        self.player: Player | None = None
        self.has_failed = False
        self._make_player = make_player
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._last: Future[Any] | None = None
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def run(self, function: Callable[[Player], Any]) -> Future[Any]:
        def with_player() -> Any:
            self.player = self.player or self._make_player()
            return function(self.player)

        self._last = self._submit(with_player)
        return self._last

    def close(self) -> Future[Any]:
        """Closes the player, from another thread if its own has not come back."""

        def close_player() -> None:
            player, self.player = self.player, None
            if player:
                player.close()

        was_busy, self._last = self.is_busy, None
        closed = self._submit(close_player)
        self._work.put(None)
        if not was_busy:
            return closed
        helper = Seat(self._make_player)
        helper.player, self.player = self.player, None
        return helper.close()

    def _submit(self, function: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()

        def work() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                self.has_failed = True
                future.set_exception(error)

        self._work.put(work)
        return future

    def _serve(self) -> None:
        while work := self._work.get():
            work()


def close_seats(seats: Iterable[Seat]) -> list[BaseException]:
    """Waits for all of them, and returns what they raised."""
    closings = wait([seat.close() for seat in seats]).done
    gc.collect()  # Some environments let go of what they hold only in __del__.
    return [error for closing in closings if (error := closing.exception())]
