"""What the services share, and the ways in which requests reach them."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor


class Service:
    cause: str | None = None  # of its growth, by design; `witness` checks that
    holder = ""  # the name that a finding must give for what is held
    is_on_device = False
    requests = 600

    def handle(self, number: int) -> object:
        raise NotImplementedError

    def serve(self, numbers: range) -> None:
        for number in numbers:
            self.handle(number)

    def forget(self) -> None:
        """Let go of what Python holds. Only the witness calls this."""

    def draw(self, number: int, low: int, high: int) -> int:
        """A random size. A second round of requests has the same sizes as the first."""
        return random.Random(number % self.requests).randint(low, high)


class PooledService(Service):
    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(3)
        self.local = threading.local()

    def serve(self, numbers: range) -> None:
        for start in range(0, len(numbers), 6):
            list(self.pool.map(self.handle, numbers[start : start + 6]))


class ThreadedService(Service):
    """A new thread for each request, four at a time."""

    def serve(self, numbers: range) -> None:
        for start in range(0, len(numbers), 4):
            threads = [threading.Thread(target=self.handle, args=(number,)) for number in numbers[start : start + 4]]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()


class AsyncService(Service):
    """Five clients, each of which waits for one answer before it asks again."""

    async def respond(self, number: int) -> object:
        await asyncio.sleep(0)
        return self.handle(number)

    def serve(self, numbers: range) -> None:
        waiting = iter(numbers)

        async def client() -> None:
            for number in waiting:
                await self.respond(number)

        async def clients() -> None:
            await asyncio.gather(*(client() for _ in range(5)))

        asyncio.run(clients())
