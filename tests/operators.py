"""An operator at a real browser: on a laptop with the keyboard alone, or on a tablet by touch."""

import contextlib
import json

from consoles import TOKEN, rows_of
from playwright.sync_api import Error

LAPTOP = {"viewport": {"width": 1366, "height": 640}}
TABLET = {"viewport": {"width": 768, "height": 1024}, "has_touch": True, "is_mobile": True}
# The page's clock moves only when a test says so, and its polls and retries come sooner.
CLOCK = """
let now = 0;
performance.now = () => now;
window.takeALook = () => (now += 1000);
const wait = setTimeout;
window.setTimeout = (task, delay) => wait(task, delay <= 3000 ? delay / 10 : delay);
if (navigator.maxTouchPoints) {  // The browser would count taps by the real clock.
    const { get } = Object.getOwnPropertyDescriptor(UIEvent.prototype, "detail");
    Object.defineProperty(UIEvent.prototype, "detail", {
        get() { return Math.min(get.call(this), 1); },
    });
}
"""
# Fetching each list's pictures would take most of a test's time.
NO_PICTURES = """
Object.defineProperty(HTMLImageElement.prototype, "src", {
    get() { return this.dataset.src; },
    set(address) { this.dataset.src = address; },
});
"""
# It waits within the page, as Playwright's own checks come up to half a second apart.
SETTLE = """async (looks) => {
    const end = Date.now() + 30_000;
    await new Promise(requestAnimationFrame);
    while (document.body.ariaBusy !== "false") {
        if (Date.now() > end) throw new Error("The page stays busy.");
        await new Promise(requestAnimationFrame);
    }
    if (looks) takeALook();
}"""
SCREEN = """() => {
    const all = (selector) => [...document.querySelectorAll(selector)];
    return {
        address: location.hash,
        hits: all("main:not([hidden]) .card").map((card) => card.dataset.id),
        camera: document.querySelector("#list-name").textContent,
        status: Object.fromEntries(
            all("#cameras :is(.seen, .absent)").map((tab) => [tab.title, tab.className])),
        route: all("#route .confirmed img").map((image) => image.src.split("/").at(-2)),
        method: document.querySelector("#method span").textContent,
    };
}"""


class Operator:
    def __init__(self, context, pictures=False):
        context.add_init_script(CLOCK if pictures else CLOCK + NO_PICTURES)
        self.page, self.address, self.faults = context.new_page(), "", []
        self.page.on("pageerror", self.faults.append)
        self.page.on("dialog", self.faults.append)
        self.page.on("request", self._note_outsiders)
        self.page.on("filechooser", lambda chooser: None)  # Or the first may open unnoticed.
        self.protocol = context.new_cdp_session(self.page)
        self.touches = self.page.evaluate("navigator.maxTouchPoints > 0")

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def arrive(self, address):
        self.address, self.faults[:] = address, []
        self.go(f"?token={TOKEN}")

    def leave(self):
        """Keep nothing of this console, so that the window can serve another test."""
        with contextlib.suppress(Error):  # A console that has stopped leaves no page.
            self.page.evaluate("localStorage.clear()")
        self.page.unroute_all(behavior="ignoreErrors")
        self.page.goto("about:blank")
        self.page.context.clear_cookies()
        self.protocol.send("Page.resetNavigationHistory")

    def go(self, end):
        self.page.goto(self.address + end)
        self.settle()

    def settle(self, looks=True):
        """Wait for the page. Then take the time that it needs to see a list, unless in haste."""
        self.page.evaluate(SETTLE, looks)

    def press(self, *keys, looks=True):
        for key in keys:
            self.page.keyboard.press(key)
            self.settle(looks)

    def tap(self, selector, looks=True):
        self[selector].tap()
        self.settle(looks)

    def do(self, key, selector):
        self.tap(selector) if self.touches else self.press(key)

    def on_card(self, index, key="Enter", button=".pick"):
        if self.touches:
            return self.tap(f"main:not([hidden]) .card:nth-child({index + 1}) {button}")
        self.press("Escape")
        way = index - self.focused_card()
        for _ in range(abs(way)):
            self.page.keyboard.press("ArrowRight" if way > 0 else "ArrowLeft")
        return self.press(key)

    def reject(self, index):
        self.on_card(index, "x", ".drop")

    def choose_method(self, name):
        self.do("m", "#method")
        self["#question select"].select_option(name)
        self.do("Enter", "#question .primary")

    def focused_card(self):
        picks = "[...document.querySelectorAll('main:not([hidden]) .pick')]"
        return self.page.evaluate(f"{picks}.indexOf(document.activeElement)")

    def screen(self):
        return self.page.evaluate(SCREEN)

    def download(self, format="csv"):
        with self.page.expect_download() as download:
            self.do({"csv": "e", "json": "j"}[format], f"#export-{format}")
        text = download.value.path().read_text("utf-8")
        return rows_of(text) if format == "csv" else json.loads(text)

    def cut_next_reply(self):
        """The server gets the next action, but its reply is lost."""
        self.page.route("**/events", lambda route: (route.fetch(), route.abort()), times=1)

    def _note_outsiders(self, request):
        if not request.url.removeprefix("blob:").startswith("http://127.0.0.1:"):
            self.faults.append(request.url)
