"""Ten services whose memory rises for a while, or rises and falls. None needs a fix."""

import functools
import os
import threading
from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import paddle

from benchmarks.services import models
from benchmarks.services.models import candidates, load, picture, predict, sentence
from benchmarks.services.service import AsyncService, PooledService, Service, ThreadedService


class BoundedCache(Service):
    """Caches the last 256 mattes. A fifth of the requests repeat the one before."""

    requests = 800

    def __init__(self) -> None:
        self.predictor = load("matting")
        self.matte = functools.lru_cache(256)(self.compute)

    def compute(self, key: int) -> np.ndarray:
        return predict(self.predictor, picture(192, 192))

    def handle(self, number: int) -> None:
        self.matte(number - (number % 5 == 4))


class WarmUp(PooledService):
    """Pads lines to five widths with oneDNN on, and loads each language's lexicon when it is first asked for."""

    def __init__(self) -> None:
        super().__init__()
        self.lexicons: dict[int, np.ndarray] = {}

    def handle(self, number: int) -> None:
        if not hasattr(self.local, "predictor"):
            self.local.predictor = load("line_reader", onednn=True)
        language = self.draw(number, 0, 29)
        if language not in self.lexicons:
            self.lexicons[language] = np.ones(2 << 20, "uint8")
        predict(self.local.predictor, picture(32, 64 * self.draw(number + 1, 1, 5)))


class Exchange:
    """A request and its response, which refer to each other."""

    def __init__(self, upload: np.ndarray) -> None:
        self.upload = upload
        self.headers = [[f"header-{index}"] for index in range(8)]
        self.response = {"request": self}


class Cycles(AsyncService):
    """Leaves each request in a reference cycle, for the collector to free."""

    requests = 1200

    def __init__(self) -> None:
        self.predictor = load("classifier")

    def handle(self, number: int) -> None:
        exchange = Exchange(picture(96, 96))
        exchange.response["scores"] = predict(self.predictor, exchange.upload)


class SecondModel(Service):
    """Loads a model of 48 MiB when the first paying customer comes, late in the run."""

    def __init__(self) -> None:
        self.predictors = {"ranker": load("ranker")}

    def handle(self, number: int) -> None:
        name = "large_ranker" if number >= 420 and number % 12 == 0 else "ranker"
        if name not in self.predictors:
            self.predictors[name] = load(name)
        predict(self.predictors[name], candidates(4))


class Bursts(Service):
    """Uploads come in bursts and wait in a queue. The run ends in the middle of one."""

    requests = 750

    def __init__(self) -> None:
        self.model = models.classifier()
        self.model.eval()
        self.waiting: deque[np.ndarray] = deque()

    @paddle.no_grad()
    def handle(self, number: int) -> None:
        arrivals = 3 if number % 250 >= 210 else int(not self.waiting)
        self.waiting.extend(picture(160, 160) for _ in range(arrivals))
        self.model(paddle.to_tensor(self.waiting.popleft()[:, :, ::2, ::2]))


class FlushedLog(PooledService):
    """Logs each embedding to a buffer, which is written out every 200 requests. The run ends with it nearly full."""

    requests = 800

    def __init__(self) -> None:
        super().__init__()
        self.predictor, self.lock = load("text_encoder"), threading.Lock()
        self.buffer: list[bytes] = []

    def handle(self, number: int) -> None:
        with self.lock:
            self.buffer.append(predict(self.predictor, sentence(self.draw(number, 60, 200))).tobytes())
            if number % 200 == 10:
                with Path(os.devnull).open("wb") as log:
                    log.writelines(self.buffer)
                self.buffer.clear()


class ExpiringSessions(ThreadedService):
    """A chat that drops a session when 90 newer ones have begun."""

    requests = 800

    def __init__(self) -> None:
        self.predictor, self.lock = load("text_encoder"), threading.Lock()
        self.sessions: OrderedDict[int, list[np.ndarray]] = OrderedDict()

    def handle(self, number: int) -> None:
        with self.lock:
            states = predict(self.predictor, sentence(self.draw(number, 10, 250)))
            self.sessions.setdefault(number // 3, []).append(states)
            if len(self.sessions) > 90:
                self.sessions.popitem(last=False)


class RecentScores(AsyncService):
    """Ranks on the device under `no_grad`, and keeps the last 100 requests' features there to detect drift."""

    is_on_device, requests = True, 400

    def __init__(self) -> None:
        self.model = models.ranker()
        self.model.eval()
        self.recent: deque[tuple[paddle.Tensor, paddle.Tensor]] = deque(maxlen=100)

    @paddle.no_grad()
    def handle(self, number: int) -> None:
        features = paddle.to_tensor(candidates(self.draw(number, 50, 250)))
        self.recent.append((features, self.model(features)))


class GrowingContext(Service):
    """Encodes the whole of a live transcript again with each new phrase, so every input is longer than the last."""

    requests = 400

    def __init__(self) -> None:
        self.model = models.text_encoder()
        self.model.eval()

    @paddle.no_grad()
    def handle(self, number: int) -> None:
        self.latest = self.model(paddle.to_tensor(sentence(16 + 8 * (number % self.requests))))


class Reloads(ThreadedService):
    """Replaces its predictor on the device with a newly published one every 50 requests."""

    is_on_device, requests = True, 400

    def __init__(self) -> None:
        self.predictor, self.lock = load("ranker"), threading.Lock()

    def handle(self, number: int) -> None:
        with self.lock:
            if number % 50 == 49:
                self.predictor = load("ranker")
            predict(self.predictor, candidates(self.draw(number, 8, 128)))


HEALTHY = (
    *(BoundedCache, WarmUp, Cycles, SecondModel, Bursts),
    *(FlushedLog, ExpiringSessions, RecentScores, GrowingContext, Reloads),
)
