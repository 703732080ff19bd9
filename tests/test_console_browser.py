"""The console's page in a real browser, on 24 cameras with long names."""

import contextlib
import csv
import io
import os
import random
import shutil
from urllib.parse import urlsplit

import numpy as np
import pytest
import stand_in
from consoles import TOKEN, client_of, described, exported, listening
from operators import LAPTOP, TABLET, Operator
from PIL import Image
from playwright.sync_api import expect
from test_footage import NINE, scene
from test_video import record

from reid_jax import StoredGallery
from reid_jax.console.guard import MAX_UPLOAD_BYTES
from reid_jax.console.watcher import Watcher
from reid_jax.retrieval.site import open_site

# The first three have two pages of crops, and the last is a video.
CAMERAS = [
    *(f"{name}, beside the revolving door" for name in ("1st", "2nd <img src=x onerror=alert(1)>")),
    "3rd 東口改札前の通路",
    *(f"Car park level minus one, by the pay machines, {number}" for number in range(1, 21)),
    "Yard",
]
SMALL_TABLET = TABLET | {"viewport": {"width": 712, "height": 1138}}
on_both = pytest.mark.parametrize("device", [LAPTOP, TABLET], ids=["keyboard", "touch"])


@pytest.fixture(scope="module")
def site(run, people, tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    paths = sorted(people.glob("*/*.jpg"))[:160]
    cameras = [*CAMERAS[:3] * 40, *CAMERAS[3:-1] * 2]
    with open(folder / "crops.csv", "w", encoding="utf-8") as file:
        rows = [
            (path, camera, NINE + 10 * n) for n, (path, camera) in enumerate(zip(paths, cameras))
        ]
        csv.writer(file).writerows([("path", "camera", "time"), *rows])
    record(folder / "yard.mp4", np.arange(70) / 10, lambda time: scene("gate", time), "h264", 10)
    stored = StoredGallery(folder / "site")
    stored.add(folder / "crops.csv", model=run)
    stored.add(folder / "yard.mp4", camera="Yard", start=NINE + 3600, detector=stand_in.find)
    return open_site(None, stored.folder)


@pytest.fixture(scope="module")
def window(browser):
    """Give each device's one window. Opening another for each test would take seconds."""
    opened = {}

    def of(device, pictures):
        if (key := (str(device), pictures)) not in opened:
            opened[key] = Operator(browser.new_context(**device), pictures)
        return opened[key]

    return of


class Desk:
    """A console, and the operators at it."""

    def __init__(self, window, site, log):
        self.window, self.site, self.log = window, site, log
        self.server, self.operators, self.address = contextlib.ExitStack(), [], ""

    def serve(self, token=TOKEN, **options):
        """Start it, or start it again on the same port."""
        self.server.close()
        self.client = client_of(self.site, self.log, detector=("stand_in:find", None), **options)
        port = urlsplit(self.address).port or 0
        self.address = self.server.enter_context(listening(self.client.service, token, port))

    def operator(self, device=LAPTOP, starts=True, pictures=False):
        self.operators.append(operator := self.window(device, pictures))
        operator.arrive(self.address)
        if starts:
            operator.on_card(0)
        return operator

    def decisions(self, number=1):
        return [row["decision"] for row in exported(self.client, number)[1:]]


@pytest.fixture
def desk(window, site, tmp_path):
    desk = Desk(window, site, tmp_path / "log.sqlite")
    desk.serve()
    yield desk
    for operator in desk.operators:
        operator.leave()
    desk.server.close()
    assert [fault for operator in desk.operators for fault in operator.faults] == []


@pytest.mark.parametrize(
    "device", [LAPTOP, TABLET, SMALL_TABLET], ids=["keyboard", "touch", "small"]
)
def test_the_next_camera_opens_at_its_top_and_the_crops_come_first(desk, device):
    operator = desk.operator(device, pictures=True)
    operator["#search .grid"].evaluate("grid => grid.scrollTop = 1000")
    operator.on_card(24)
    assert operator.screen()["camera"] == CAMERAS[2] and operator.focused_card() == 0
    for part in ("#list-name", "#search .card >> nth=0", "#search .card >> nth=5", "#query"):
        expect(operator[part]).to_be_in_viewport(ratio=0.99)
    for picture in ("#query", "#search .card img >> nth=0", "#route .confirmed img"):
        expect(operator[picture]).to_have_js_property("naturalWidth", 128)
    ending = CAMERAS[1][-3:]  # Names may differ only there.
    expect(operator["#route .confirmed"]).to_contain_text(f"…{ending}")
    size = device["viewport"]
    assert operator["#search .grid"].bounding_box()["height"] > 0.55 * size["height"]
    assert operator.page.evaluate("document.documentElement.scrollWidth") == size["width"]


def test_no_key_makes_a_decision_that_was_not_meant(desk):
    operator = desk.operator()
    operator.press("m", "ArrowUp", "ArrowUp", "Enter", "Enter", looks=False)
    chosen = operator.screen()["method"]
    assert chosen == described(desk.client, 1)["method"] not in ("adaptive", "adaptive_time")
    operator.press("m", "ArrowUp", "Escape", "m")
    operator.page.keyboard.type("mean")
    assert operator.screen()["method"] == chosen
    operator.press("Enter")
    assert operator.screen()["method"] == "mean"
    operator["#search [aria-label='Next page']"].focus()
    operator.press("Enter", "Enter")
    assert "page=2" in operator.screen()["address"]
    operator.press("f", "n", "x", "Escape", ",")
    operator["#search .grid"].evaluate("grid => grid.style.paddingBottom = '900px'")
    operator["#search .grid"].evaluate("grid => grid.scrollTop = 300")
    operator.press("Enter")  # Its card is out of sight.
    expect(operator[":focus"]).to_be_in_viewport(ratio=0.9)
    assert desk.decisions() == []


def test_a_second_enter_does_not_fall_on_the_list_that_the_first_one_opened(desk):
    operator = desk.operator()
    for keys in (["s", "Enter"], ["r", "Enter"], ["v", "Escape"], ["]"], ["."]):
        operator.press(*keys[:-1])
        operator.press(keys[-1], "Enter", looks=False)
        operator.settle()
        assert desk.decisions() == [], keys
    operator.press("v")
    operator["#sighting-reject"].focus()
    operator.press("Enter", "Enter", looks=False)
    assert desk.decisions() == ["reject"]
    operator.settle()
    operator.press("Enter")
    assert desk.decisions() == ["reject", "confirm"]


def test_a_held_or_doubled_key_decides_once(desk):
    operator = desk.operator()
    for key in ("x", "n", "Enter", "u"):
        for _ in range(3):
            operator.page.keyboard.down(key)
            operator.settle()
        operator.page.keyboard.up(key)
    assert desk.decisions() == ["reject", "absent"]
    operator.press("Enter", "Enter", "n", looks=False)
    operator.press("[", "n")  # They were seen there.
    assert desk.decisions() == ["reject", "absent", "confirm"]


@on_both
def test_a_double_click_or_tap_decides_once(desk, device):
    operator = desk.operator(device, starts=False)
    for target in ("#picker .pick >> nth=20", "#search .drop >> nth=0", "#absent"):
        box = operator[target].bounding_box()
        at = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for count in (1, 2):
            if operator.touches:
                operator.page.touchscreen.tap(**at)
            else:
                operator.page.mouse.move(**at)
                operator.page.mouse.down(click_count=count)
                operator.page.mouse.up(click_count=count)
            operator.settle(looks=not operator.touches)  # A mouse's double click may be slow.
        operator.settle()
    assert desk.decisions() == ["reject", "absent"]


def test_by_touch_reject_is_in_sight_and_off_the_picture(desk):
    operator = desk.operator(TABLET)
    drop = operator[".drop >> nth=1"]  # Of a card that has no focus.
    assert drop.evaluate("drop => drop.checkVisibility({opacityProperty: true})")
    assert min(drop.bounding_box()[side] for side in ("width", "height")) >= 36
    box = operator["#search .pick >> nth=0"].bounding_box()
    operator.page.touchscreen.tap(box["x"] + box["width"] - 8, box["y"] + 8)
    operator.settle()
    assert desk.decisions() == ["confirm"]


@on_both
def test_the_address_is_the_state(desk, device):
    operator = desk.operator(device)
    screens = [operator.screen()]
    for key, selector in (("a", "#cameras .all"), (".", "#search [aria-label='Next page']")):
        operator.do(key, selector)
        screens.append(operator.screen())
    operator.do("f", "#search [name=after]")
    operator.page.keyboard.type("2024-01-31 09:20:00")
    operator.do("Enter", "#search .window button")
    narrowed = operator.screen()
    hits = described(desk.client, 1, everywhere=True, after="2024-01-31T09:20")["hits"]
    assert narrowed["hits"] == [hit["id"] for hit in hits] != screens[1]["hits"]
    operator.page.reload()
    operator.settle()
    assert operator.screen() == narrowed
    for screen in screens[::-1]:
        operator.page.go_back()
        operator.settle()
        assert operator.screen() == screen
    operator.do("q", "#new")
    operator.on_card(3)
    operator.go("#1")
    operator.on_card(0)
    assert (desk.decisions(1), desk.decisions(2)) == (["confirm"], [])
    operator.go("#99")
    expect(operator["#notice"]).to_contain_text("no search 99")
    assert operator.screen()["address"].startswith("#1?")


@on_both
def test_a_search_is_named_found_and_erased(desk, device):
    operator = desk.operator(device)
    operator.do("r", "#name")
    operator.page.keyboard.type("<b>Red</b> coat")
    operator.do("Enter", "#question .primary")
    operator.do("q", "#new")
    operator.on_card(1)
    operator.do("s", "#earlier")
    assert operator.screen()["hits"] == ["2", "1"]
    operator.do("f", "#find input")
    operator.page.keyboard.type("<b>red")
    operator.do("Enter", "#find button")
    assert operator.screen()["hits"] == ["1"]
    operator.reject(0)
    if not operator.touches:
        operator.press("Tab")
    operator.do("Enter", "#question .primary")
    assert operator.screen()["hits"] == []
    assert desk.client.get("/api/searches/1").status_code == 404


def test_two_operators_cannot_undo_each_other_unawares(desk):
    first, second = desk.operator(), desk.operator(TABLET, starts=False)
    first.on_card(0)
    second.tap("#earlier")
    second.on_card(0)
    second.on_card(1)
    expect(second["#notice"]).to_contain_text("belongs to")
    first.page.route("**/status*", lambda route: None)  # So that this page stays stale.
    second.tap("#take")
    second.tap("#undo")
    assert len(first.screen()["route"]) == 1
    first.press("x")
    assert first.screen()["route"] == [] == desk.decisions()
    expect(first["#take"]).to_be_visible()
    first.press("t", "Enter")
    expect(second["#route .confirmed"]).to_have_count(1)  # With no action of its own.
    expect(second["#take"]).to_be_visible()


@on_both
def test_a_cut_or_slow_reply_and_a_restart_lose_and_double_nothing(desk, device):
    operator = desk.operator(device)
    for _ in range(2):
        operator.on_card(0)
    operator.cut_next_reply()
    operator.do("u", "#undo")
    assert desk.decisions() == ["confirm"] and len(operator.screen()["route"]) == 1

    held = []
    operator.page.route("**/events", lambda route: held.append(route), times=1)
    for _ in range(2):
        operator["#absent"].tap() if operator.touches else operator.page.keyboard.press("n")
        expect(operator["#search .grid"]).to_have_css("opacity", "0.45")
    held[0].continue_()
    operator.settle()
    assert desk.decisions() == ["confirm", "absent"]

    before = operator.screen()
    desk.server.close()
    operator.choose_method("max")
    expect(operator["#notice"]).to_contain_text("did not answer")
    assert operator.screen() == before
    desk.serve(token="the-token-of-the-second-start")
    expect(operator["#notice"]).to_contain_text("needs its token")
    operator.page.reload()
    operator["[name=token]"].fill("the-token-of-the-second-start")
    operator.page.keyboard.press("Enter")
    expect(operator["#search"]).to_be_visible()
    assert operator.screen() == before


def test_a_link_on_another_site_works_beside_a_second_console(desk):
    operator = desk.operator()
    with listening(desk.client.service, "another+token/entirely") as other:
        tab = operator.page.context.new_page()
        tab.goto(f"data:text/html,<a href='{other}?token=another+token/entirely'>console</a>")
        tab.click("a")
        expect(tab.locator("#picker")).to_be_visible()
        tab.close()
    operator.on_card(0)
    assert desk.decisions() == ["confirm"]


@on_both
def test_a_track_opens_to_its_crops_and_its_frame(desk, device):
    operator = desk.operator(device)
    operator.go("#1?camera=Yard")
    hit = described(desk.client, 1, camera="Yard")["hits"][0]
    operator.on_card(0, "v", ".more")
    expect(operator["#others .card"]).to_have_count(hit["crops"])
    expect(operator["#frame"]).to_contain_text(f"Frame {hit['frame']},")
    frame = np.asarray(
        Image.open(io.BytesIO(desk.client.get(f"/api/crops/{hit['id']}/frame").content))
    )
    left, top, width, height = hit["box"]
    inside = np.s_[top + 4 : top + height - 4, left + 4 : left + width - 4]
    assert np.abs(frame.astype(int) - scene("gate", (hit["frame"] - 1) / 10))[inside].mean() < 12
    operator.page.go_back()
    expect(operator["#sighting"]).to_be_hidden()
    operator.on_card(0, "v", ".more")
    operator.do("Escape", "#sighting .close")
    expect(operator.page).to_have_url(f"{desk.address}#1?camera=Yard")
    operator.on_card(0, "v", ".more")
    if not operator.touches:
        operator.press("Shift+Tab", "Shift+Tab")
    operator.do("Enter", "#sighting-pick")
    expect(operator["#sighting"]).to_be_hidden()
    assert operator.screen()["route"] == [hit["id"]] and hit["crops"] > 1


@on_both
def test_a_search_starts_from_a_person_in_a_photo_or_from_a_box(desk, device, tmp_path):
    def offer(name):
        with operator.page.expect_file_chooser() as chooser:
            operator.do("o", "#upload")
        chooser.value.set_files(tmp_path / name)
        expect(operator["#scene"]).to_be_visible()
        expect(operator["#scene-hint"]).to_contain_text("Drag over")

    def query_colour(number):
        expect(operator["#scene"]).to_be_hidden()
        picture = Image.open(io.BytesIO(desk.client.get(f"/api/searches/{number}/picture").content))
        return np.array(picture.getpixel((64, 128)))

    operator, red, blue = desk.operator(device, starts=False), (220, 0, 0), (0, 0, 220)
    photo = Image.new("RGB", (816, 614), stand_in.GROUND)
    photo.paste(red, (80, 120, 240, 490))
    photo.paste(blue, (560, 120, 720, 490))
    photo.save(tmp_path / "photo.tiff")  # Which no browser reads.
    offer("photo.tiff")
    if not operator.touches:
        operator.press("Tab")
    operator.do("Enter", "[aria-label='Person 2']")
    assert np.abs(query_colour(1) - blue).max() < 10

    # Past the megapixels and the bytes that the server takes, and stored on its side.
    (exif := Image.Exif())[0x0112] = 6
    photo.rotate(90, expand=True).resize((6140, 8160), 0).save(tmp_path / "phone.jpg", exif=exif)
    os.truncate(tmp_path / "phone.jpg", MAX_UPLOAD_BYTES + 1)
    offer("phone.jpg")
    if operator.touches:
        box, protocol = operator["#stage"].bounding_box(), operator.protocol
        for kind, share in (("touchStart", 0.12), ("touchMove", 0.2), ("touchMove", 0.28)):
            point = {
                "x": box["x"] + share * box["width"],
                "y": box["y"] + 2 * share * box["height"],
            }
            protocol.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        operator.page.wait_for_timeout(200)  # Chromium swallows the tap that follows a flick.
        protocol.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        expect(operator["#drawn"]).to_be_visible()
    else:
        operator.press(*["ArrowLeft"] * 14, "Shift+ArrowUp")
    operator.do("Enter", "#scene-search")
    assert np.abs(query_colour(2) - red).max() < 10


def test_the_page_follows_a_gallery_that_changes(desk, people, tmp_path):
    stored = StoredGallery(shutil.copytree(desk.site.stored.folder, tmp_path / "site"))
    watcher = Watcher(stored.folder, lambda: open_site(None, stored.folder))
    desk.site = watcher.open_site()
    desk.serve()
    operator = desk.operator()
    operator.press("ArrowRight")
    gone, focused, *_ = operator.screen()["hits"]
    stored.remove(id=gone)
    shutil.copytree(people / "yard", tmp_path / "new" / "Attic")
    stored.add(tmp_path / "new")
    watcher.catch_up(desk.client.service)
    expect(operator["#cameras"]).to_contain_text("Attic")
    assert gone not in operator.screen()["hits"]
    operator.settle()
    operator.press("Enter")
    assert operator.screen()["route"] == [focused]


def test_a_study_is_paused_by_a_key_and_by_leaving(desk):
    desk.serve(study=True)
    operator = desk.operator()
    operator.press("p", "x", "m")
    expect(operator["#paused"]).to_be_visible()
    operator.press("Enter", "Enter", looks=False)
    expect(operator["#paused"]).to_be_hidden()
    operator.settle()
    operator.press("x", "a", "q")  # A study has no list of all cameras.
    kinds = [event["kind"] for event in desk.client.service.log.events(1)]
    assert [kind for kind in kinds if kind != "active"] == ["pause", "look", "reject", "pause"]


@on_both
def test_after_a_random_walk_the_screen_the_export_and_the_log_agree(desk, device):
    rng, operator, meant = random.Random(len(device)), desk.operator(device), []

    def status():
        absent = {camera: "absent" for kind, camera, _ in meant if kind == "absent"}
        seen = [CAMERAS[0], *(camera for kind, camera, _ in meant if kind == "confirm")]
        return absent | dict.fromkeys(seen, "seen")

    counts = {"confirm": 4, "reject": 5, "absent": 6, "undo": 3, "camera": 3}
    counts |= {"all": 2, "page": 2, "method": 2, "back": 2, "reload": 1}
    for kind in rng.sample(list(counts), sum(counts.values()), counts=counts.values()):
        screen, gallery = operator.screen(), desk.site.gallery
        if rng.random() < 0.2:
            operator.cut_next_reply()
        if kind in ("confirm", "reject") and screen["hits"]:
            id = screen["hits"][index := rng.randrange(min(len(screen["hits"]), 9))]
            meant.append((kind, gallery.crops.camera[gallery.row_of(id)], id))
            (operator.on_card if kind == "confirm" else operator.reject)(index)
        elif kind == "absent" and screen["camera"] in set(CAMERAS) - set(status()):
            meant.append((kind, screen["camera"], None))
            operator.do("n", "#absent")
        elif kind == "undo" and meant:
            meant.pop()
            operator.do("u", "#undo")
        elif kind == "camera":
            operator.do(rng.choice("[]"), f"#cameras button >> nth={rng.randrange(1, 6)}")
        elif kind == "all":
            operator.do("a", "#cameras .all")
        elif kind == "page":
            operator.press(rng.choice(",."))
        elif kind == "method":
            operator.choose_method(rng.choice(["mean", "max", "adaptive"]))
        elif (
            kind in ("back", "reload")
            and operator.page.evaluate("navigation.currentEntry.index") > 1
        ):
            operator.page.go_back() if kind == "back" else operator.page.reload()
            operator.settle()
        assert operator.screen()["status"] == status()

    standing = [each for each in meant if each[0] != "absent" or status()[each[1]] == "absent"]
    assert {kind for kind, *_ in standing} == {"confirm", "reject", "absent"}
    exact = operator.download("json")
    assert [(r["decision"], r["camera"], r["id"]) for r in exact["decisions"][1:]] == standing
    assert [(r["decision"], r["camera"]) for r in operator.download()[1:]] == [
        s[:2] for s in standing
    ]
    expect(operator["#notice"]).to_contain_text("apostrophe")
    screen = operator.screen()
    assert sorted(screen["route"]) == sorted(id for kind, _, id in meant if kind == "confirm")
    assert screen["method"] == exact["method"]
    operator.leave()
    desk.serve()
    operator.go(f"?token={TOKEN}{screen['address']}")
    assert operator.screen() == screen
