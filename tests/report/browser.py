"""A headless Chromium that reaches nothing but the files it is given."""

import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.support.wait import WebDriverWait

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


class Page:
    def __init__(self, driver, path):
        self.driver = driver
        self._address = path.as_uri()
        self.resize(1280)
        driver.get(self._address)

    def resize(self, width, height=3000, is_phone=False):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": is_phone}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.driver.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": is_phone})

    def swipe(self, x, y, up):
        moves = [("touchMove", [{"x": x, "y": y - up * part / 10}]) for part in range(1, 11)]
        for kind, points in [("touchStart", [{"x": x, "y": y}]), *moves, ("touchEnd", [])]:
            self.driver.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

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
