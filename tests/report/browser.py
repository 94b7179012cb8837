"""A headless Chromium that reaches nothing but the files it is given."""

import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.support.wait import WebDriverWait

from paddle_trainer.cli import main

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
)


def start_chromium(profile):
    chromium, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (chromium and driver):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("the page's tests need chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*_FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if as_root else [])):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return webdriver.Chrome(options, Service(driver))


def write_report(run, folder):
    assert main(["report", str(run), "-o", str(folder / "report.html")]) == 0
    return folder / "report.html"


class Page:
    def __init__(self, driver, path, width=1280, height=3000, is_phone=False):
        self.driver = driver
        self._address = path.as_uri()
        self.resize(width, height, is_phone)
        self.driver.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": "mouseMoved", "x": 0, "y": 0})
        driver.get(self._address)

    def resize(self, width, height=3000, is_phone=False):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": is_phone}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.driver.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": is_phone})

    def touch(self, *moments):
        """Put fingers down, move them through each list of (x, y), and lift them."""
        first, *later = [[{"x": x, "y": y, "id": n} for n, (x, y) in enumerate(fingers)] for fingers in moments]
        for kind, points in [("touchStart", first), *(("touchMove", points) for points in later), ("touchEnd", [])]:
            self.driver.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    def swipe(self, x, y, up):
        self.touch(*([(x, y - up * part / 10)] for part in range(11)))

    def press(self, *keys):
        ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    def place_of(self, chart, x, from_top=100):
        """Scroll a chart into the window, and return where a value of its x axis is there."""
        self.evaluate(f"byId('{chart}-chart').scrollIntoView({{block: 'center'}})")
        (box,), axis = self.boxes(f"#{chart}-chart"), f"byId('{chart}-chart')._fullLayout.xaxis"
        return round(box["left"] + self.evaluate(f"{axis}._offset + {axis}.l2p({x})")), round(box["top"] + from_top)

    def mouse_at(self, chart, x, from_top=100):
        """Begin actions of the mouse there."""
        actions = ActionChains(self.driver, duration=0)
        actions.w3c_actions.pointer_action.move_to_location(*self.place_of(chart, x, from_top))
        return actions

    def point_at(self, chart, x, from_top=100):
        """Return what the page then reads out."""
        self.mouse_at(chart, x, from_top).perform()
        return self.readout(chart)

    def readout(self, chart):
        return self.texts(f"#{chart}-readout > *")

    def extent(self, chart, axis="xaxis"):
        return self.evaluate(f"byId('{chart}-chart')._fullLayout.{axis}.range")

    def curve(self, name):
        return self.evaluate(f"byId('memory-chart').data.find((trace) => trace.name === '{name}').y")

    def table(self, chart):
        """Open a chart's table, and return its cells."""
        if not self.evaluate(f"byId('{chart}-figures').open"):
            self.find(f"#{chart}-figures summary").send_keys(Keys.ENTER)
        rows = f"[...document.querySelectorAll('#{chart}-figures tr')]"
        return self.wait_until(lambda: self.evaluate(f"{rows}.map((row) => [...row.cells].map((c) => c.textContent))"))

    def layer_box(self, label):
        slices = "[...document.querySelectorAll('#layer-chart .slice')]"
        return self.evaluate(f"{slices}.find((node) => node.textContent.includes({json.dumps(label)}))?.firstChild")

    def shown(self, selector):
        """The texts of those that are not hidden, with their spaces tidied."""
        nodes = f"[...document.querySelectorAll('{selector}')].filter((node) => node.checkVisibility())"
        return [" ".join(text.split()) for text in self.evaluate(f"{nodes}.map((node) => node.textContent)")]

    def boxes(self, selector):
        return self.evaluate(
            f"[...document.querySelectorAll('{selector}')].map((node) => node.getBoundingClientRect())"
        )

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def evaluate(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll('{selector}')].map((node) => node.textContent)")

    def wait_until(self, condition):
        return WebDriverWait(self.driver, 30, poll_frequency=0.05).until(lambda _: condition())

    def problems(self):
        """What the page wrote to the console, and each address that it asked for."""
        events = (json.loads(entry["message"])["message"] for entry in self.driver.get_log("performance"))
        requests = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
        asked = [request["request"]["url"] for request in requests if request["documentURL"] == self._address]
        assert self._address in asked, "requests are not being logged"
        others = [address for address in asked if address != self._address and not address.startswith("data:")]
        return [entry["message"] for entry in self.driver.get_log("browser")] + others
