import numpy as np
import pytest

from tests.report.browser import MARKUP, opened
from tests.runs import metrics, train
from turnout import Record
from turnout.record.layer import LayerRecord
from turnout.report.history import MOST_POINTS, History
from turnout.report.printing import plain_console
from turnout.report.terminal import load_table
from turnout.train.metrics import StepMetrics


def test_long_runs_are_thinned_to_means():
    unused = dict.fromkeys(["seconds", "tokens_per_second", "grad_norm", "learning_rate", "z_loss"], 0)
    rows = (
        StepMetrics(step=step, loss=2 * step, weighted_loss=0, scores=[1, step], max_loads=[3, 4], **unused)
        for step in range(1, 5001)
    )
    history = History.of(rows)
    assert MOST_POINTS / 2 <= len(history.steps) <= MOST_POINTS
    assert history.steps[0] == (1 + history.span) / 2
    np.testing.assert_allclose([history.losses / 2, history.scores[1]], [history.steps] * 2)


def test_the_table_shows_collapse_among_many_experts(capsys):
    counts = [0] * 895 + [10]
    layer = LayerRecord(
        name="ffn", num_experts=896, top_k=1, tokens=10, counts=counts, kept=counts, prob_sums=counts
    )
    plain_console().print(load_table(Record(layers=[layer])))
    assert capsys.readouterr().out.split()[-3:] == ["896.00", "895/896", "·" * 31 + "█"]


@pytest.mark.slow
def test_the_page_draws_the_saved_figures_offline(workspace):
    (workspace / MARKUP).write_text("0123456789" * 100)
    assert train("run", MARKUP) == 0
    with opened(workspace / "run/report.html") as page:
        loss, _, _, heat, *_ = page.evaluate(
            """[...document.querySelectorAll('.js-plotly-plot')].map(({_fullData: [trace]}) =>
                trace.z ? trace.z.map(row => [...row]) : [...trace.y])"""
        )
        assert page.locator(".js-plotly-plot").count() == 9  # 3 over time, 1 map, 2 layers, 3 of domains
        labels = page.locator(".ytick").all_text_contents()
    assert loss == pytest.approx([row["loss"] for row in metrics(workspace / "run")])
    counts = np.array([layer.counts for layer in Record.load(workspace / "run/record.json").layers])
    np.testing.assert_allclose(heat, counts / counts.mean(1, keepdims=True), rtol=1e-6)
    assert labels.count(MARKUP) == 2
