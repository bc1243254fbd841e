import numpy as np
import pytest

from tests.hf.families import saved_model
from tests.report.browser import MARKUP, opened
from tests.runs import json_of
from turnout._folder import Folder
from turnout.audit.audit import Audit

pytestmark = pytest.mark.slow
HOSTILE = f"</script><!--{MARKUP} {{{{ 7 * 7 }}}} &amp; café 東京\n" * 5


def test_the_page_shows_the_audit_and_text_stays_text(workspace, capsys):
    saved_model(workspace / "model")
    (workspace / MARKUP).write_text(HOSTILE, encoding="utf-8")
    result = json_of(capsys, "audit", "model", MARKUP, "prose.txt", "--out", "out")
    sample = Audit.load(Folder(workspace / "out")).sample
    visible = [at for at in range(len(HOSTILE.encode())) if sample.text.pieces[at]]
    with opened(workspace / "out/report.html") as page:
        assert sorted(page.locator(".finding span").all_text_contents()) == sorted(
            finding["message"] for finding in result["findings"]
        )
        scores, own = page.evaluate("document.querySelector('.js-plotly-plot')._fullData.map(t => [...t.y])")
        assert scores == [layer["score"] for layer in result["layers"]]
        assert own[0] == result["source"]["own_loss"]["value"] / 2
        assert page.locator("#passages h3").all_text_contents() == [MARKUP, "prose.txt"]
        assert page.locator(".passage").first.text_content() == HOSTILE
        assert page.locator("img").count() == 0
        for index, layer in enumerate(result["layers"]):
            page.select_option("#layer", str(index))
            tokens, choices = page.locator(".passage").first.locator("span"), sample.experts[index, visible]
            assert tokens.evaluate_all("spans => spans.map(span => span.title)") == [
                f"experts {a}, {b}" for a, b in choices
            ]
            busiest = page.locator("#typical button").first
            assert int(busiest.text_content()) == np.argmax(layer["counts"])
            busiest.click()
            coloured = tokens.evaluate_all("spans => spans.map(span => span.style.length > 0)")
            assert coloured == (choices == np.argmax(layer["counts"])).any(1).tolist()
            assert page.locator("#pairs tr").count() > 0


def test_the_page_stays_small_at_90_layers_of_896_experts(workspace, capsys):
    sizes = {
        "num_hidden_layers": 90,
        "num_local_experts": 896,
        "num_experts_per_tok": 16,
        "intermediate_size": 2,
    }
    saved_model(workspace / "model", "granitemoe", **sizes)
    json_of(capsys, "audit", "model", "--max-tokens", 4096, "--out", "out")
    assert (workspace / "out/report.html").stat().st_size < 12e6
    with opened(workspace / "out/report.html") as page:
        page.select_option("#layer", "89")
        assert page.locator("#typical tr").count() == 896
        assert page.locator("*").count() < 30_000
