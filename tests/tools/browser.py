"""Drives a real Chromium with its own mouse and keyboard events, through the DevTools protocol on a pipe."""

import base64
import contextlib
import itertools
import json
import os
import select
import signal
import subprocess
import time

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-pipe"
)
PATIENCE = 120
KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "ArrowUp": 38, "ArrowDown": 40}
CONTROL, SHIFT = 2, 8


class Browser:
    def __init__(self, program, profile):
        flags = [*FLAGS.split(), f"--user-data-dir={profile}"] + ["--no-sandbox"] * (os.geteuid() == 0)
        # Chromium reads commands from descriptor 3, and answers on 4.
        self.process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self.numbers, self.unread, self.session, self.errors = itertools.count(1), b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Runtime.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.resize(1366, 650)

    def close(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()

    def call(self, method, **params):
        request = {"id": next(self.numbers), "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != request["id"]:
            if message.get("method") == "Runtime.exceptionThrown":
                self.errors.append(message["params"]["exceptionDetails"])
        if "error" in message:
            raise RuntimeError(message["error"])
        return message["result"]

    def _receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], "Chromium does not answer"
            chunk = self.process.stdout.read(1 << 20)
            assert chunk, "Chromium has ended"
            self.unread += chunk
        message, _, self.unread = self.unread.partition(b"\0")
        return json.loads(message)

    def js(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer and not self.errors, (answer, self.errors)
        return answer["result"].get("value")

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE
        while True:
            with contextlib.suppress(RuntimeError):  # While one document gives way to the next.
                if self.js(condition):
                    return
            assert time.monotonic() < deadline, condition
            time.sleep(0.02)

    def open(self, path, fragment=""):
        """As a new document, even if only the fragment differs."""
        self.errors.clear()
        self.call("Page.navigate", url="about:blank")
        self.call("Page.navigate", url=path.as_uri() + fragment)
        self.wait_for("location.protocol === 'file:' && document.readyState === 'complete'")

    def resize(self, width, height):
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )

    def texts(self, selector):
        return self.js(
            f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => node.textContent)"
        )

    def centre_of(self, selector, text=""):
        return self.js(f"""{{
            const all = [...document.querySelectorAll({json.dumps(selector)})];
            const node = all.find((each) => each.textContent.includes({json.dumps(text)}));
            node.scrollIntoView({{ block: "nearest" }});
            const box = node.getClientRects()[0];
            ({{ x: box.x + box.width / 2, y: box.y + box.height / 2 }})
        }}""")

    def drag(self, start, end):
        for type_, place in (("mousePressed", start), ("mouseMoved", end), ("mouseReleased", end)):
            self.call("Input.dispatchMouseEvent", type=type_, button="left", clickCount=1, **place)

    def click(self, selector, text=""):
        place = self.centre_of(selector, text)
        self.drag(place, place)

    def press(self, *keys, modifiers=0):
        for key in keys:
            text = "" if modifiers else "\r" if key == "Enter" else key * (len(key) == 1)
            code = KEY_CODES.get(key) or (ord(key.upper()) if key.isalnum() else 0)
            event = {"key": key, "windowsVirtualKeyCode": code, "modifiers": modifiers}
            self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **event)
            self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def fill(self, name, text):
        self.click(f'[name="{name}"]')
        self.press("a", modifiers=CONTROL)
        self.press(text[0])
        self.call("Input.insertText", text=text[1:])

    def go_back(self):
        self.js(
            "new Promise((done) => { addEventListener('hashchange', () => done(), { once: true }); history.back(); })"
        )

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
