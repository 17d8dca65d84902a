"""Headless Chromium, and plain HTTP requests, for the tests of the web page."""

import base64
import contextlib
import json
import os
import re
import shutil
import subprocess
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import psutil

from tests.support.waiting import wait_until

PHONE, DESKTOP = (390, 844), (1400, 900)
# WebDriver's codes for the keys that type nothing.
_KEYS = {"Tab": "\ue004", "Enter": "\ue007", "Escape": "\ue00c", "Space": " ", "Down": "\ue015"}


def request(url, body=None, *, headers=None, tls=None):
    """Returns refusals too, and goes through no proxy."""
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    try:
        asked = urllib.request.Request(url, body, headers or {})
        reply = urllib.request.build_opener(*handlers).open(asked, timeout=60)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return SimpleNamespace(status=reply.status, headers=reply.headers, body=reply.read())


def url_of(daemon):
    return re.search(r"the web page is at (\S+)", daemon.log.read_text())[1]


class Browser:
    """The few WebDriver commands that these tests need."""

    def __init__(self, driver_url, profile):
        flags = [
            "--headless",
            "--disable-gpu",
            "--disable-software-rasterizer",
            "--disable-quic",
            "--no-first-run",
            "--disable-sync",
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
            "--disable-dev-shm-usage",
            # The browser's own pages, which it would load unseen, cost more than ours.
            "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,PreloadTopChromeWebUI",
            "--window-size=900,600",
        ]
        flags += [f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        options = {"binary": shutil.which("chromium"), "args": flags}
        # It would begin with its page for new tabs, which takes two seconds to load.
        options["prefs"] = {"session": {"restore_on_startup": 4, "startup_urls": ["about:blank"]}}
        wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "SEVERE"}}
        wanted["acceptInsecureCerts"] = True  # Each test's server has a CA of its own.
        self._url = f"{driver_url}/session"
        self._url += "/" + self.call("", capabilities={"alwaysMatch": wanted})["sessionId"]

    def call(self, path, **body):
        reply = request(self._url + path, json.dumps(body).encode())
        if reply.status != 200:
            raise RuntimeError(reply.body.decode())
        return json.loads(reply.body)["value"]

    def run(self, script, *arguments):
        return self.call("/execute/sync", script=script, args=arguments)

    def texts(self, selector):
        """Of the elements that can be seen."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((found) => found.checkVisibility()).map((found) => found.textContent)"""
        return self.run(script, selector)

    def wait_for(self, selector, text=""):
        # Waiting inside the page costs far less than asking again and again.
        script = """const [selector, text, done] = arguments;
            const fits = (found) => found.checkVisibility() && found.textContent.includes(text);
            const look = () => [...document.querySelectorAll(selector)].some(fits)
                ? done(true) : setTimeout(look, 10);
            look()"""

        def is_there():
            with contextlib.suppress(RuntimeError):  # The page may be loading anew.
                return self.call("/execute/async", script=script, args=[selector, text])

        wait_until(is_there)

    def click(self, selector):
        self.call(f"/element/{self._find(selector)}/click")

    def type(self, selector, text):
        self.call(f"/element/{self._find(selector)}/value", text=text)

    def press(self, *keys):
        """On whatever has the focus. A key is a character, or a name such as "Tab"."""
        codes = [_KEYS.get(key, key) for key in keys]
        strokes = [{"type": way, "value": code} for code in codes for way in ("keyDown", "keyUp")]
        self.call("/actions", actions=[{"type": "key", "id": "keyboard", "actions": strokes}])

    def focused(self):
        """The text of the element that has the focus, or None if none has."""
        script = (
            "const at = document.activeElement; return at === document.body ? null : at.textContent"
        )
        return self.run(script)

    def resize(self, width, height):
        sizes = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.devtools("Emulation.setDeviceMetricsOverride", **sizes)

    def colour_scheme(self, scheme):
        """Either "light" or "dark"."""
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.devtools("Emulation.setEmulatedMedia", features=features)

    def scrolls_sideways(self):
        return self.run("const e = document.documentElement; return e.scrollWidth > e.clientWidth")

    def screenshot(self, path, whole=True):
        """Of the whole page, or of only what the window shows."""
        size = self.devtools("Page.getLayoutMetrics")["cssContentSize"]
        area = {"captureBeyondViewport": True, "clip": {**size, "scale": 1}} if whole else {}
        picture = self.devtools("Page.captureScreenshot", **area)["data"]
        Path(path).write_bytes(base64.b64decode(picture))

    def devtools(self, command, **parameters):
        return self.call("/goog/cdp/execute", cmd=command, params=parameters)

    def go(self, fragment):
        """To an address within the page, such as "#/usage"."""
        self.run("location.hash = arguments[0]", fragment)

    def address(self):
        return self.run("return location.hash")

    def reload(self):
        self.call("/refresh")

    def back(self):
        self.call("/back")

    def open(self, url):
        """Signed out, and with no earlier errors."""
        if self.run("return location.href") != url:
            self.call("/url", url=url)
        self.wait_for("#sign-in, #sign-out")
        if self.texts("#sign-out"):
            self.click("#sign-out")
        self.wait_for("#sign-in")
        self.errors()

    def sign_in(self, url, token):
        self.open(url)
        self.run("token.value = arguments[0]; token.form.requestSubmit()", token)

    def stay_signed_in(self, url, token):
        """Loading the page is most of a test's cost, so this keeps one that is already there."""
        script = "return location.href.startsWith(arguments[0]) && sessionStorage['gim-token']"
        if self.run(script, url) != token:
            self.sign_in(url, token)

    def errors(self):
        return [entry["message"] for entry in self.call("/se/log", type="browser")]

    def _find(self, selector):
        return self.call("/element", using="css selector", value=selector).popitem()[1]


@contextlib.contextmanager
def chromium(folder):
    log = folder / "driver.log"
    with log.open("w") as file:
        driver = psutil.Popen(["chromedriver", "--port=0"], stdout=file, stderr=subprocess.STDOUT)
    try:
        port = wait_until(lambda: re.search(r"successfully on port (\d+)\.", log.read_text()))[1]
        yield Browser(f"http://127.0.0.1:{port}", folder / "profile")
    finally:
        for process in [*driver.children(recursive=True), driver]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        driver.wait()
