"""An HTTP service that finds the subject of a picture with Paddle Inference. It knows nothing of tracing:

paddle-trainer run examples/serve_images.py                          # until Ctrl-C
curl --data-binary @photo.jpg http://127.0.0.1:8000                  # in another terminal
paddle-trainer summary .

paddle-trainer run examples/serve_images.py --requests 400 --leak    # calls itself, grows, and stops
"""

import argparse
import contextlib
import http.client
import io
import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import inference, nn
from PIL import Image

HOST, MODEL, WORKERS = "127.0.0.1", "matting/inference", 2
SIZES = [(256, 192), (192, 256), (224, 224)]  # of the pictures that it sends itself

Array = NDArray[np.float32]


def export_model() -> None:
    """A real service would load trained weights."""
    paddle.seed(0)
    model = nn.Sequential(nn.Conv2D(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2D(8, 1, 1), nn.Sigmoid())
    paddle.jit.save(model, MODEL, input_spec=[paddle.static.InputSpec([1, 3, None, None], name="image")])


class Matting:
    """A predictor serves one thread at a time, so each request borrows one of a few copies."""

    def __init__(self) -> None:
        suffix = "pdmodel" if paddle.__version__.startswith("2.") else "json"
        config = inference.Config(f"{MODEL}.{suffix}", f"{MODEL}.pdiparams")
        config.disable_glog_info()
        self.original = inference.create_predictor(config)
        self.idle: queue.Queue[inference.Predictor] = queue.Queue()
        for _ in range(WORKERS):
            self.idle.put(self.original.clone())

    def find_subject(self, picture: Image.Image) -> Array:
        pixels = np.asarray(picture.convert("RGB"), np.float32) / 255
        predictor = self.idle.get()
        try:
            predictor.get_input_handle("image").copy_from_cpu(pixels.transpose(2, 0, 1)[None].copy())
            predictor.run()
            mask: Array = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
            return mask
        finally:
            self.idle.put(predictor)


class Server(ThreadingHTTPServer):
    def __init__(self, port: int, keeps_results: bool) -> None:
        super().__init__((HOST, port), Handler)
        self.matting = Matting()
        self.keeps_results = keeps_results
        self.results: list[Array] = []


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_POST(self) -> None:
        try:
            picture = Image.open(io.BytesIO(self.rfile.read(int(self.headers.get("Content-Length", 0)))))
            picture.load()
        except (OSError, ValueError):
            self.send_error(HTTPStatus.BAD_REQUEST, "Send a picture")
            return
        mask = self.server.matting.find_subject(picture)
        if self.server.keeps_results:
            self.server.results.append(mask)  # The leak: nothing ever takes a mask out again.
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"subject_share": float((mask > 0.5).mean())}).encode())

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Only errors are worth a line."""


def send_picture(port: int, size: tuple[int, int]) -> int:
    body = io.BytesIO()
    Image.radial_gradient("L").resize(size).save(body, "JPEG")
    with contextlib.closing(http.client.HTTPConnection(HOST, port)) as connection:
        connection.request("POST", "/", body.getvalue())
        response = connection.getresponse()
        response.read()
        return response.status


def send_pictures_and_stop(server: Server, count: int) -> None:
    try:
        with ThreadPoolExecutor(WORKERS) as clients:
            sizes = [SIZES[index % len(SIZES)] for index in range(count)]
            statuses = list(clients.map(send_picture, [server.server_port] * count, sizes))
        print(f"Answered {statuses.count(HTTPStatus.OK)} of {count} requests")
    finally:
        server.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port")
    parser.add_argument("--leak", action="store_true", help="keep every result in a list")
    parser.add_argument("--requests", type=int, help="send this many requests, and stop")
    options = parser.parse_args()

    export_model()
    with Server(options.port, keeps_results=options.leak) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"Listening on http://{HOST}:{server.server_port}", flush=True)
        if options.requests is not None:
            threading.Thread(target=send_pictures_and_stop, args=(server, options.requests), daemon=True).start()
        server.serve_forever()


if __name__ == "__main__":
    main()
