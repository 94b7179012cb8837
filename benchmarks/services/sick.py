"""Ten services whose memory grows, each for one reason."""

import asyncio
import ctypes
import mmap
import queue
import threading
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import paddle

from benchmarks.services import models
from benchmarks.services.models import candidates, load, picture, predict, sentence
from benchmarks.services.service import AsyncService, PooledService, Service, ThreadedService

LIBC = ctypes.CDLL(None)
LIBC.malloc.restype = LIBC.mmap.restype = ctypes.c_void_p


class History(Service):
    """Removes backgrounds, and remembers each job with its matte."""

    cause, holder, requests = "held", "jobs", 400

    def __init__(self) -> None:
        self.predictor = load("matting")
        self.jobs: list[dict[str, object]] = []

    def handle(self, number: int) -> None:
        self.jobs.append({"id": number, "status": "done", "matte": predict(self.predictor, picture(192, 192))})

    def forget(self) -> None:
        self.jobs.clear()


@dataclass
class Conversation:
    turns: list[np.ndarray] = field(default_factory=list)


class Sessions(ThreadedService):
    """A chat whose users leave after three turns. Their sessions never expire."""

    cause, holder = "held", "sessions"

    def __init__(self) -> None:
        self.predictor, self.lock = load("text_encoder"), threading.Lock()
        self.sessions: dict[str, Conversation] = {}

    def handle(self, number: int) -> None:
        with self.lock:
            states = predict(self.predictor, sentence(self.draw(number, 10, 250)))
            self.sessions.setdefault(f"user-{number // 3}", Conversation()).turns.append(states)

    def forget(self) -> None:
        self.sessions.clear()


class KeptErrors(PooledService):
    """Rejects every tenth upload and keeps the exception, whose traceback holds the picture."""

    cause, holder = "held", "errors"

    def __init__(self) -> None:
        super().__init__()
        self.model = models.classifier()
        self.model.eval()
        self.errors: list[Exception] = []

    def handle(self, number: int) -> None:
        try:
            self.classify(number)
        except ValueError as error:
            self.errors.append(error)

    def classify(self, number: int) -> int:
        upload = picture(320, 320)
        with paddle.no_grad():
            scores = self.model(paddle.to_tensor(upload[:, :, ::4, ::4]))
        if number % 10 == 7:
            raise ValueError("no class is likely enough")
        return int(scores.argmax())

    def forget(self) -> None:
        self.errors.clear()


class Graphs(AsyncService):
    """Ranks without `no_grad`, and keeps each mean score for a dashboard. The scores pin their graphs."""

    cause, holder, is_on_device, requests = "held", "mean_scores", True, 300

    def __init__(self) -> None:
        self.model = models.ranker()
        self.model.eval()
        self.mean_scores: list[paddle.Tensor] = []

    def handle(self, number: int) -> None:
        scores = self.model(paddle.to_tensor(candidates(self.draw(number, 20, 100))))
        self.mean_scores.append(scores.mean())

    def forget(self) -> None:
        self.mean_scores.clear()


class LateOutage(AsyncService):
    """Sends each upload on to an archive. That goes down late in the run, and the uploads queue up for a retry."""

    cause, holder, requests = "held", "retries", 1000

    def __init__(self) -> None:
        self.predictor, self.lock = load("classifier", onednn=True), threading.Lock()
        self.retries: queue.Queue[tuple[int, bytes]] = queue.Queue()

    async def respond(self, number: int) -> None:
        await asyncio.to_thread(self.handle, number)

    def handle(self, number: int) -> None:
        upload = picture(128, 128)
        with self.lock:
            predict(self.predictor, upload)
        if number >= 650:
            self.retries.put((number, upload.tobytes()))

    def forget(self) -> None:
        self.retries = queue.Queue()


class TextLines(PooledService):
    """Reads lines of any width with oneDNN on, with a copy of the predictor in each thread."""

    cause, requests = "shape_cache", 400

    def __init__(self) -> None:
        super().__init__()
        self.original = load("line_reader", onednn=True)

    def handle(self, number: int) -> None:
        if not hasattr(self.local, "predictor"):
            self.local.predictor = self.original.clone()
        predict(self.local.predictor, picture(32, self.draw(number, 40, 640)))


class Documents(PooledService):
    """Renders all of a document's pages before it sorts them. Now and then a document is long, and ever longer."""

    cause, requests = "allocator", 300

    def __init__(self) -> None:
        super().__init__()
        self.predictor, self.lock = load("classifier"), threading.Lock()
        self.thumbnails: deque[np.ndarray] = deque(maxlen=self.requests)

    def handle(self, number: int) -> None:
        place = number % self.requests
        count = 2 * place + 200 if place % 40 == 25 else 3
        pages = [np.full((3, 210, 148), 200, "uint8") for _ in range(count)]
        with self.lock:
            predict(self.predictor, pages[0][None, :, ::2, ::2].astype("float32"))
        self.thumbnails.append(pages[-1][:, ::4, ::4].copy())


class BulkRanking(Service):
    """Ranks a few candidates a request on the device, and three times a whole catalogue, which grows."""

    cause, is_on_device, requests = "allocator", True, 300

    def __init__(self) -> None:
        self.predictor = load("ranker")

    def handle(self, number: int) -> None:
        catalogues = {60: 6000, 130: 9000, 200: 14000}
        predict(self.predictor, candidates(catalogues.get(number % self.requests, self.draw(number, 8, 64))))


class LeakyDecoder(ThreadedService):
    """A decoder in C returns a buffer that the caller should free."""

    cause = "native"

    def __init__(self) -> None:
        self.predictor, self.lock = load("classifier"), threading.Lock()

    def handle(self, number: int) -> None:
        shape = (1, 3, 32 * self.draw(number, 4, 8), 192)
        size = int(np.prod(shape))
        decoded = LIBC.malloc(ctypes.c_size_t(size))
        ctypes.memset(decoded, 128, size)
        pixels = np.frombuffer(ctypes.string_at(decoded, size), "uint8").reshape(shape)
        with self.lock:
            predict(self.predictor, pixels.astype("float32"))


class MappedFrames(Service):
    """A camera's driver maps each frame, and nothing unmaps it."""

    cause, requests = "native", 500

    def __init__(self) -> None:
        self.model = models.classifier()
        self.model.eval()

    @paddle.no_grad()
    def handle(self, number: int) -> None:
        size, access = 3 * 240 * 320, mmap.PROT_READ | mmap.PROT_WRITE
        frame = LIBC.mmap(None, ctypes.c_size_t(size), access, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        ctypes.memset(frame, 90, size)
        pixels = np.frombuffer(ctypes.string_at(frame, size), "uint8").reshape(1, 3, 240, 320)
        self.model(paddle.to_tensor(pixels[:, :, ::4, ::4].astype("float32")))


SICK = (
    *(History, Sessions, KeptErrors, Graphs, LateOutage),
    *(TextLines, Documents, BulkRanking, LeakyDecoder, MappedFrames),
)
