"""Every kind of page, on a phone and on a desktop, in light and in dark."""

from contextlib import chdir

import pytest

from tests.cli.test_chat import save_chat_model
from tests.hf.families import saved_model
from tests.report.browser import opened
from tests.runs import PROSE, TINY, turnout
from turnout._folder import Folder
from turnout.audit.audit import Audit

pytestmark = pytest.mark.slow
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
DESKTOP = {"viewport": {"width": 1440, "height": 900}}
TRAIN = "train prose.txt digits.txt --config tiny.toml"
PAGES = {
    "run": f"{TRAIN} --out run --capacity-factor 1 --experts 16",
    "audit": "audit model prose.txt digits.txt --max-tokens 512 --out audit",
    "small": "compress model prose.txt digits.txt --keep-experts 0.5 --max-tokens 256 --out small",
    "tuned": "finetune assistant prose.txt --steps 2 --context 32 --eval-tokens 32 --out tuned",
    "plan": "plan deepseek-v3 --devices 64 --out plan",
    "runs": "compare run a-second-run-with-a-long-name --out runs/report.html",
}
CUT_OFF = """() => [...document.querySelectorAll("th, td, dd, p, pre, .chart")].filter(node => {
    const box = node.getBoundingClientRect();
    return box.width && (box.right > document.documentElement.clientWidth || box.left < 0);
}).map(node => node.textContent.slice(0, 40))"""
BROKEN_NUMBERS = """() => [...document.querySelectorAll("td")].flatMap(cell => [...cell.childNodes])
    .filter(node => node.nodeType === Node.TEXT_NODE)
    .flatMap(node => [...node.data.matchAll(/\\d[\\d.,]*\\d/g)].filter(({0: number, index}) => {
        const range = new Range();
        range.setStart(node, index);
        range.setEnd(node, index + number.length);
        return range.getClientRects().length > 1;
    }).map(([number]) => number))"""
COVERING_LEGENDS = """() => [...document.querySelectorAll(".chart")].filter(chart => {
    const box = part => chart.querySelector(part)?.getBoundingClientRect();
    const legend = box(".legend"), plot = box(".nsewdrag");
    return legend && legend.bottom > plot.top + 1;
}).length"""
BRIGHTNESS = """() => {
    const brightness = colour => colour.match(/[\\d.]+/g).slice(0, 3).reduce((sum, x) => sum + x / 765, 0);
    const texts = [...document.querySelectorAll(".chart text")].map(text => getComputedStyle(text).fill);
    const {backgroundColor, color} = getComputedStyle(document.body);
    return [backgroundColor, color, ...texts].map(brightness);
}"""


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    for name, text in {"prose.txt": PROSE, "digits.txt": "0123456789" * 300, "tiny.toml": TINY}.items():
        (folder / name).write_text(text, encoding="utf-8")
    with chdir(folder):
        saved_model(folder / "model")
        save_chat_model("assistant")
        for command in (f"{TRAIN} --out a-second-run-with-a-long-name", *PAGES.values()):
            assert turnout(*command.split()) == 0
    return folder


@pytest.mark.parametrize("name", PAGES)
def test_nothing_is_cut_off_or_covered_and_all_follows_the_colour_scheme(name, pages):
    for screen in (PHONE, DESKTOP):
        with opened(pages / name / "report.html", **screen) as page:
            page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
            page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
            assert page.evaluate("document.documentElement.scrollWidth") == screen["viewport"]["width"]
            assert page.locator("h1 + .verdict").count() == 1
            assert page.evaluate(CUT_OFF) == page.evaluate(BROKEN_NUMBERS) == []
            assert page.evaluate(COVERING_LEGENDS) == 0
            for scheme in ("light", "dark"):
                page.emulate_media(color_scheme=scheme)
                paper, *inks = page.evaluate(BRIGHTNESS)
                assert (paper > 0.5) == (scheme == "light")
                assert min(abs(ink - paper) for ink in inks) > 0.6


def test_a_swipe_on_a_chart_scrolls_the_page(pages):
    with opened(pages / "run/report.html", **PHONE) as page:
        (chart := page.locator(".chart").first).evaluate("chart => chart.scrollIntoView({block: 'center'})")
        box, view = chart.bounding_box(), "chart => [scrollY, chart._fullLayout.yaxis.range]"
        before, touches = chart.evaluate(view), page.context.new_cdp_session(page)
        x, y = box["x"] + box["width"] / 2, box["y"] + 0.7 * box["height"]
        for kind, moved in [("touchStart", 0), *(("touchMove", 20 * step) for step in range(1, 7))]:
            touches.send(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - moved}]}
            )
        touches.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_function("top => scrollY > top + 50", arg=before[0], timeout=20_000)
        assert chart.evaluate(view)[1] == before[1]


def test_a_tap_shows_a_tokens_experts_and_presses_a_button(pages):
    audit = Audit.load(Folder(pages / "audit"))
    with opened(pages / "audit/report.html", **PHONE) as page:
        assert "layer" in page.locator(".ytitle").all_text_contents()
        page.locator(".passage span").nth(3).tap()
        experts = audit.sample.experts[int(page.input_value("#layer")), 3].tolist()
        assert page.locator("#legend button").all_text_contents() == list(map(str, experts))
        button = page.locator(f"#typical button[value='{experts[0]}']")
        look = "button => [button.ariaPressed, getComputedStyle(button).boxShadow !== 'none']"
        for pressed in (["true", True], ["false", False]):
            button.tap()
            assert button.evaluate(look) == pressed


def test_after_back_the_picker_names_the_layer_that_is_shown(pages):
    audit = Audit.load(Folder(pages / "audit"))
    with opened(pages / "audit/report.html") as page:
        page.select_option("#layer", str(1 - int(page.input_value("#layer"))))
        page.goto("about:blank")
        page.go_back()
        page.wait_for_function("!document.querySelector('.chart:not(.js-plotly-plot)')")
        loads = audit.record.layers[int(page.input_value("#layer"))].loads
        shown = page.locator("#typical td:nth-child(2)").all_text_contents()
        assert [float(load[:-1]) for load in shown] == pytest.approx(sorted(loads, reverse=True), abs=0.006)


def test_an_expert_that_takes_every_token_is_said_to(workspace):
    saved_model(workspace / "model", num_local_experts=2)
    assert turnout("audit", "model", "prose.txt", "--max-tokens", 64, "--out", "out") == 0
    with opened(workspace / "out/report.html") as page:
        assert page.locator("#typical i").all_text_contents() == ["takes every token"] * 2
