"""Headless Chromium, driven over its DevTools pipe, so that no port is opened."""

import json
import os
import select
import subprocess

_PATIENCE = 60  # seconds
_FLAGS = """--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run
--disable-background-networking --disable-component-update --disable-sync --disable-dev-shm-usage"""
# Chromium reads commands from descriptor 3 and answers on 4.
_ON_ITS_PIPES = 'exec "$@" 3<&0 4>&1 </dev/null >&2'


class Browser:
    def __init__(self, program, profile):
        flags = [*_FLAGS.split(), f"--user-data-dir={profile}"]
        flags += (
            ["--no-sandbox"] if os.geteuid() == 0 else []
        )  # it will not start as root otherwise
        command = ["sh", "-c", _ON_ITS_PIPES, "sh", program, *flags, "about:blank"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._unread, self._calls, self._session, self._events = b"", 0, {}, []
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")

    def open(self, path, width=1200, scheme="light"):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        preference = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[preference])
        self._events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.events("Page.loadEventFired"):
            self._events.append(self._message())

    def value(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression):
        """The expression's value for each element `e` that matches."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.value(f"{found}.map(e => {expression})")

    def events(self, method):
        """Since the page was opened."""
        return [event["params"] for event in self._events if event.get("method") == method]

    def call(self, method, **params):
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._message()).get("id") != self._calls:
            self._events.append(message)
        assert "error" not in message, message
        return message["result"]

    def close(self):
        self._process.terminate()
        self._process.communicate(timeout=_PATIENCE)

    def _message(self):
        answers = self._process.stdout
        while b"\0" not in self._unread:
            assert select.select([answers], [], [], _PATIENCE)[0], "Chromium does not answer"
            part = os.read(answers.fileno(), 1 << 20)
            assert part, "Chromium has exited"
            self._unread += part
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
