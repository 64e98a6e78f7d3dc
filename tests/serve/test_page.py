"""The web page, in Chromium, against a real service."""

import json
import os
import queue
import re
import subprocess
import threading
from contextlib import closing
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from playwright.sync_api import expect
from support.browser import chromium, tab
from support.deployed import store
from support.service import Server

import lumora as lm
from lumora.serve import database, keys

MARKUP = "<img src=x onerror=alert(1)><b>me</b>"
DONE = "[DONE]"
LONG_NAME = "x" * 64
PHONE = {"width": 320, "height": 568}
ROW = np.ones((1, 4), np.float32)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    with tab(browser) as opened:
        yield opened


@pytest.fixture(scope="module")
def server(tmp_path_factory, perceptron):
    flags = "--admin-key", "admin", "--price", "1000", "--max-upload", "1MiB", "--search", "0"
    data = tmp_path_factory.mktemp("page") / "data"
    store(data, mine=1, numbered=2, shared=3, wobbly=2, **{LONG_NAME: 5})
    started = Server(data, "--device", "reference", *flags)
    try:
        started.deploy(perceptron, "tiny")
        yield started
    finally:
        started.stop()


def sign_in(page, server, key="admin"):
    page.goto(server.url)
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Deployments")).to_be_focused()


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def row_of(page, name):
    return page.get_by_role("listitem").filter(has=page.get_by_role("heading", name=name))


def upload(page, path, name):
    page.get_by_label("Choose a .lumora file").set_input_files(path)
    page.get_by_label("Name", exact=True).fill(name)
    page.keyboard.press("Enter")


def confirm(page, action):
    button(page.get_by_role("dialog"), action).click()


def poll(page):
    """Have the page read the service's state now, as it does when its tab comes to the front."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def pasted(command):
    """The first output of the example, when a shell runs it."""
    variables = {"PATH": os.environ["PATH"], "LUMORA_API_KEY": "admin"}
    answer = subprocess.run(["sh", "-c", command], env=variables, capture_output=True, check=True)
    return json.loads(answer.stdout)["outputs"][0]["data"]


def test_a_key_is_asked_for_and_kept_for_the_tab(page, server):
    page.goto(server.url)
    expect(page.get_by_label("API key")).to_be_focused()
    for key, problem in (("kéy€", "only ASCII"), ("wrong", "does not know this key")):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("#key-error")).to_contain_text(problem)
    sign_in(page, server)
    page.reload()
    expect(row_of(page, "tiny")).to_be_visible()
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    button(page, "Change key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    expect(row_of(page, "tiny")).to_have_count(0)


def test_upload_call_roll_back_and_delete(page, server, perceptron, weights):
    sign_in(page, server)
    upload(page, perceptron, "mine")
    expect(page.locator("#upload-status")).to_have_text("mine is live, as version 2.")
    url, command = page.locator("#uploaded pre").all_text_contents()
    assert url == f"{server.url}/v2/models/mine/infer"
    expected = np.maximum(ROW @ weights[0], 0) @ weights[1]
    np.testing.assert_allclose(pasted(command), expected[0], rtol=1e-5)

    button(page, "Roll back mine").press("Enter")
    expect(button(page, "Cancel")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(row_of(page, "mine")).to_contain_text("Version 1")
    expect(row_of(page, "mine").locator(".state")).to_have_text("running")
    expect(button(page, "Roll back mine")).to_have_count(0)
    expect(page.locator("#uploaded")).to_be_empty()

    # Escape means no, even after an earlier yes.
    button(page, "Delete mine").click()
    page.keyboard.press("Escape")
    button(page, "Delete mine").click()
    assert server.shown("mine")["version"] == 1
    button(page.get_by_role("dialog"), "Delete").click()
    expect(row_of(page, "mine")).to_have_count(0)
    assert server.http.get("/api/deployments/mine").status_code == 404


@pytest.mark.slow
def test_a_new_version_a_rollback_and_a_version_by_number(page, server, perceptron):
    sign_in(page, server)
    row, notice = row_of(page, "numbered"), page.locator("#toast-status")
    button(page, "Roll back numbered").click()
    confirm(page, "Roll back")
    expect(row.locator(".facts")).to_contain_text("Version 1")
    expect(notice).to_have_text("Rolled numbered back to version 1.")
    expect(row.locator("summary")).to_be_focused()

    with page.expect_file_chooser() as chooser:
        button(page, "New version of numbered").click()
    chooser.value.set_files(perceptron)
    expect(page.locator("#name-hint")).to_contain_text("replaces version 1 of numbered")
    button(page, "Replace").click()
    expect(page.locator("#upload-status")).to_have_text("numbered is live, as version 3.")
    expect(notice).to_be_empty()

    button(page, "Roll back numbered").click()
    expect(page.get_by_role("dialog")).to_contain_text("Roll back numbered to version 1?")
    confirm(page, "Roll back")
    expect(row.locator(".facts")).to_contain_text("Version 1")
    expect(page.locator("#upload-status")).to_be_empty()

    row.locator("summary").click()
    button(page, "Make live: version 2 of numbered").click()
    confirm(page, "Make live")
    expect(notice).to_have_text("Version 2 of numbered is live.")
    assert server.shown("numbered")["version"] == 2

    # The notice goes as soon as someone else makes it untrue.
    server.http.post("/api/deployments/numbered/rollback").raise_for_status()
    poll(page)
    expect(row.locator(".facts")).to_contain_text("Version 1")
    assert notice.text_content() == ""


def test_a_second_tabs_stale_click_does_nothing(page, server, perceptron):
    listing = server.http.get("/api/deployments").json()
    page.route("**/api/deployments", lambda route: route.fulfill(json=listing))
    sign_in(page, server)
    after = server.http.post("/api/deployments/shared/rollback").json()
    refusal = "shared has changed meanwhile, and is at version 2: this request did nothing"

    row_of(page, "shared").locator("summary").click()
    for label in ("Roll back shared", "Make live: version 1 of shared", "Delete shared"):
        button(page, label).click()
        expect(page.locator("#toast-error")).to_be_empty()
        page.locator("#confirm-yes").click()
        expect(page.locator("#toast-error")).to_contain_text(refusal)
    upload(page, perceptron, "shared")
    expect(page.locator("#upload-error")).to_have_text(refusal)
    assert server.shown("shared") == after


def test_a_failure_is_reported_in_view_and_goes_when_it_is_over(page, server):
    page.set_viewport_size(PHONE)
    page.clock.install()
    sign_in(page, server)
    error = page.locator("#toast-error")
    page.route("**/api/**", lambda route: route.abort("connectionrefused"))
    button(page, "Delete wobbly").click()
    confirm(page, "Delete")
    expect(error).to_have_text("Could not delete wobbly The service does not answer.")
    expect(error).to_be_in_viewport(ratio=1)
    expect(page.locator("#deployments-title")).not_to_be_in_viewport()
    expect(page.locator("#trouble")).to_contain_text("The service does not answer.")

    page.unroute("**/api/**")
    poll(page)
    expect(page.locator("#trouble")).to_be_empty()
    assert error.text_content() == ""

    # A double click on Delete does not also answer the question that its first click asks.
    button(page, "Delete wobbly").click()
    box = page.locator("#confirm-yes").bounding_box()
    page.mouse.move(box["x"] + 5, box["y"] + 5)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert page.get_by_role("dialog").is_visible()
    confirm(page, "Delete")
    expect(page.get_by_text("Deleted wobbly.")).to_be_in_viewport(ratio=1)
    page.clock.fast_forward(9000)
    assert not page.locator("#toast").is_visible()


def test_everything_fits_a_phone(page, server):
    def busy_hour(route):
        since = int(route.request.url.split("since=")[1].split("&")[0])
        sums = dict.fromkeys(("requests", "seconds", "cost", "input_tokens", "output_tokens"), 1e7)
        route.fulfill(
            json={"usage": [{"time": since, "deployment": LONG_NAME, "key": "k", **sums}]}
        )

    page.route("**/api/usage?*", busy_hour)
    page.set_viewport_size(PHONE)
    sign_in(page, server)
    row_of(page, LONG_NAME).locator("summary").click()
    expect(page.get_by_role("cell")).to_have_count(5)
    overflowing = """all => {
        const edge = (node) => node.getBoundingClientRect().right;
        return all.filter((x) => edge(x) > edge(x.closest(".panel"))).map((x) => x.outerHTML);
    }"""
    assert page.locator(".panel :is(button, td, h3, dd, span)").evaluate_all(overflowing) == []
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


class Speaker(BaseHTTPRequestHandler):
    """Streams what the test puts in the server's `words`. Any other value drops the connection."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.server.asked.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.send_header("Access-Control-Allow-Origin", "*")
        self.end_headers()
        while isinstance(text := self.server.words.get(), str):
            chunk = json.dumps({"choices": [{"delta": {"content": text}}]})
            event = f"data: {text if text == DONE else chunk}\n\n"
            self.wfile.write(f"{len(event):x}\r\n{event}\r\n".encode())
            if text == DONE:
                self.wfile.write(b"0\r\n\r\n")
                return

    def log_message(self, *arguments):
        pass


@pytest.fixture
def speaker(page, server):
    """A language model on the page, whose answers come at the pace that the test sets."""
    listing = server.http.get("/api/deployments").json()
    listing["deployments"][0]["kind"] = "language"
    page.route("**/api/deployments", lambda route: route.fulfill(json=listing))
    with ThreadingHTTPServer(("127.0.0.1", 0), Speaker) as site:
        site.asked, site.words = queue.Queue(), queue.Queue()
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{site.server_port}"
        page.route("**/v1/chat/completions", lambda route: route.continue_(url=url))
        yield site
        site.words.put(None)
        site.shutdown()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_an_answer_leaves_stop_in_view_and_the_focus_alone(page, server, speaker):
    page.set_viewport_size(PHONE)
    sign_in(page, server)
    answer, stop = page.locator("#chat-log .assistant").last, button(page, "Stop")
    page.get_by_label("Message").fill("Count")
    # Send is at the foot of the screen, as when it has just been scrolled to.
    button(page, "Send").evaluate("x => x.scrollIntoView({block: 'end'})")
    button(page, "Send").dblclick()
    speaker.words.put("line\n" * 100 + "end")
    expect(answer).to_contain_text("end")
    expect(stop).to_be_in_viewport(ratio=1)
    expect(page.locator("#chat-log")).to_be_in_viewport(ratio=0.99)
    assert speaker.asked.qsize() == 1

    page.get_by_label("Name", exact=True).fill("typing")
    speaker.words.put(DONE)
    expect(stop).to_be_hidden()
    expect(page.get_by_label("Name", exact=True)).to_be_focused()

    say(page, "Again")
    speaker.words.put("half")
    expect(answer).to_have_text("half")
    stop.click()
    expect(stop).to_be_hidden()
    expect(page.get_by_label("Message")).to_be_focused()
    assert page.locator("#chat-error").text_content() == "" and speaker.asked.qsize() == 2


def test_a_notice_does_not_cover_stop_on_a_phone(page, server, speaker):
    page.set_viewport_size(PHONE)
    sign_in(page, server)
    say(page, "Count")
    speaker.words.put("one")
    expect(page.locator("#chat-log .assistant")).to_have_text("one")
    page.route("**/api/deployments/tiny*", lambda route: route.abort())
    page.route("**/api/deployments", lambda route: route.abort())
    button(page, "Delete tiny").click()
    confirm(page, "Delete")
    error, stop = page.locator("#toast-error"), button(page, "Stop")
    expect(error).to_contain_text("Could not delete tiny")
    stop.evaluate("x => x.scrollIntoView({block: 'end'})")
    expect(error).to_be_in_viewport(ratio=1)
    notice = page.locator("#toast").bounding_box()
    assert notice["y"] + notice["height"] <= stop.bounding_box()["y"]
    stop.click()
    expect(stop).to_be_hidden()


def test_the_chat_says_plainly_that_the_service_is_down(page, server, speaker):
    sign_in(page, server)
    error = page.locator("#chat-error")
    say(page, "Hello")
    speaker.words.put("Hel")
    expect(page.locator("#chat-log .assistant")).to_have_text("Hel")
    speaker.words.put(None)
    expect(error).to_have_text("The answer broke off: the service stopped answering.")
    for down in (lambda route: route.abort(), lambda route: route.fulfill(status=502, body="<p>")):
        button(page, "New chat").click()
        expect(error).to_be_empty()
        page.route("**/v1/chat/completions", down)
        say(page, "Hello")
        expect(error).to_have_text("The service does not answer.")
        expect(page.get_by_label("Message")).to_have_value("Hello")


def test_the_next_key_neither_sees_nor_sends_the_last_keys_chat(page, server, speaker):
    def chat_as(key, text):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_label("Message")).to_have_value("")
        assert "secret" not in page.content()
        say(page, text)
        speaker.words.put("secret answer")
        speaker.words.put(DONE)
        expect(page.locator("#chat-log .assistant")).to_have_text("secret answer")
        assert speaker.asked.get()["messages"] == [{"role": "user", "content": text}]
        page.get_by_label("Message").fill("secret draft")

    with closing(database.connect(server.data)) as stored:
        page.goto(server.url)
        chat_as(keys.KeyStore(stored).add("leaver", may_deploy=False), "first secret")
        keys.KeyStore(stored).revoke("leaver")
        poll(page)
        expect(page.locator("#key-error")).to_have_text("The service does not know this key.")
        chat_as(keys.KeyStore(stored).add("joiner", may_deploy=False), "second secret")

    # While the service is down, the page cannot load afresh: it hides the chat, and waits.
    page.route("**/api/service", lambda route: route.abort())
    button(page, "Change key").click()
    expect(page.locator("#trouble")).to_contain_text("The service does not answer.")
    assert not page.locator("#chat").is_visible()
    page.unroute("**/api/service")
    poll(page)
    chat_as("admin", "third")


@pytest.mark.slow
def test_bad_and_cancelled_uploads_are_explained(page, server):
    sign_in(page, server)

    def drop(name, size):
        make = """([name, size]) => {
            const dragged = new DataTransfer();
            dragged.items.add(new File([new Uint8Array(size)], name));
            return dragged;
        }"""
        dragged = page.evaluate_handle(make, [name, size])
        page.dispatch_event("#drop", "drop", {"dataTransfer": dragged})

    def refusal(text):
        button(page, "Deploy").click()
        expect(page.locator("#upload-error")).to_contain_text(text)

    refusal("Choose a file first.")
    drop("large.lumora", 2 << 20)
    refusal("The file has 2 MiB, and the limit is 1 MiB.")
    drop("<b>my model.lumora", 100)
    expect(page.locator("#file-name")).to_have_text("<b>my model.lumora")
    expect(page.get_by_label("Name", exact=True)).to_have_value("b-my-model")
    refusal("the uploaded file")
    page.get_by_label("Name", exact=True).fill("../up")
    refusal("A name has 1 to 64")

    slow = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 10_000}
    page.context.new_cdp_session(page).send("Network.emulateNetworkConditions", slow)
    drop("slow.lumora", 1 << 20)
    page.get_by_label("Name", exact=True).fill("slow")
    page.keyboard.press("Enter")
    expect(page.locator("#progress-text")).to_have_text(re.compile(r"[\d.]+ KiB of 1 MiB"))
    page.keyboard.press("Enter")
    expect(page.locator("#upload-error")).to_have_text("The upload was cancelled.")


def test_a_calling_key_named_with_markup_sees_its_usage(page, server):
    with closing(database.connect(server.data)) as stored:
        key = keys.KeyStore(stored).add(MARKUP, may_deploy=False)
    server.infer("tiny", x=ROW)
    for _ in range(3):
        server.post("tiny", {"Authorization": f"Bearer {key}"}, x=ROW).raise_for_status()
    (used,) = (row for row in server.usage("tiny") if row["key"] == MARKUP)

    page.set_viewport_size({"width": 320, "height": 640})
    sign_in(page, server, key)
    expect(page.locator("#caller")).to_have_text(f"Key: {MARKUP}")
    expect(page.get_by_text("This key may only call models")).to_be_visible()
    expect(page.get_by_role("button")).to_have_text(["Change key"])

    page.get_by_label("By key").check()
    expect(page.get_by_role("rowheader")).to_have_text([MARKUP])
    shown = [float(x.replace(",", "")) for x in page.get_by_role("cell").all_text_contents()]
    assert shown == pytest.approx([used["seconds"], 3, used["seconds"] * 1000], rel=0.005)
    assert page.locator("b, img[onerror]").count() == 0
    page.get_by_text("Endpoint and versions").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_the_chart_shows_each_period(page, server):
    def two_days(route):
        since = int(route.request.url.split("since=")[1].split("&")[0])
        rest = {"key": "k", "seconds": 1, "cost": 0, "input_tokens": 5, "output_tokens": 2}
        days = [(0, "a", 10), (0, MARKUP, 30), (29, "a", 20)]
        rows = [
            {"time": since + day * 86400, "deployment": name, "requests": requests, **rest}
            for day, name, requests in days
        ]
        route.fulfill(json={"usage": rows})

    page.route("**/api/usage?*step=86400", two_days)
    sign_in(page, server)
    for period, bars in (("Hour", 60), ("Day", 24), ("Month", 30)):
        page.get_by_label(period, exact=True).check()
        expect(page.locator("[data-bar]")).to_have_count(bars)
    expect(page.locator("#measures strong")).to_have_text(["3", "60", "0", "21"])
    page.get_by_role("radio", name="Requests").check()
    heights = page.locator(".piece").evaluate_all("all => all.map(x => x.height.baseVal.value)")
    assert np.sort(heights) / min(heights) == pytest.approx([1, 2, 3])

    page.keyboard.press("Tab")
    expect(page.locator("#reading > span")).to_have_text(["a 20"])
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#reading > span")).to_have_text(["none"])
    page.keyboard.press("Home")
    expect(page.locator("#reading > span")).to_have_text([f"{MARKUP} 30", "a 10"])


@pytest.mark.slow
def test_the_example_quotes_names_and_fills_large_inputs(page, server, tmp_path):
    name = f"it's $(echo) {MARKUP}"
    compiled = lm.compile(lambda x: lm.sum(x[name], axis=1))
    lm.export(compiled, tmp_path / "wide.lumora", {name: np.zeros((2, 300), np.float32)})
    sign_in(page, server)
    upload(page, tmp_path / "wide.lumora", "wide")
    assert pasted(page.locator("#uploaded .command").text_content()) == [300, 300]
    expect(row_of(page, "wide").locator("dt").first).to_contain_text(name)


@pytest.mark.slow
def test_the_page_outlasts_a_restart(page, serve):
    server = serve()
    page.goto(server.url)
    expect(page.get_by_text("Nothing is deployed yet")).to_be_visible()
    server.stop()
    expect(page.locator("#trouble")).to_contain_text("The service does not answer")
    serve("--port", server.url.rpartition(":")[2])
    expect(page.locator("#trouble")).to_be_empty()


@pytest.fixture
def other_site(tmp_path):
    (folder := tmp_path / "site").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


def test_another_site_cannot_drive_a_keyless_service(browser, page, serve, tmp_path, other_site):
    store(tmp_path / "data", tiny=1)
    server = serve("--search", "0")
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 1, 1, 1]}]
    infer = "/v2/models/tiny/infer", {"method": "POST", "body": json.dumps({"inputs": inputs})}

    def send(page, path, options):
        script = "([url, options]) => fetch(url, options).then(x => x.status, () => 'blocked')"
        return page.evaluate(script, [server.url + path, options])

    with browser.new_page() as foreign:
        foreign.goto(other_site)
        # A browser sends these unasked, so only the service can refuse them.
        for path, options in (infer, ("/api/deployments/tiny/rollback", {"method": "POST"})):
            with foreign.expect_response(server.url + path) as answer:
                send(foreign, path, options | {"mode": "no-cors"})
            assert answer.value.status == 403
        for method in ("GET", "DELETE"):
            assert send(foreign, "/api/deployments/tiny", {"method": method}) == "blocked"
        # Nor can it frame the page, to steer the user's clicks.
        with foreign.expect_console_message(lambda message: "frame-ancestors" in message.text):
            foreign.set_content(f'<iframe src="{server.url}"></iframe>')
    assert server.shown("tiny")["state"] == "idle"
    assert server.usage("tiny") == []

    page.goto(server.url)
    assert send(page, *infer) == 200
