"""The measures by hand, and what the page says. test_report_in_browser.py uses its controls."""

import html
import json
import random
import re
import string

import pytest

from tests.files import write_jsonl
from tests.processes import error_of
from trl_shaping.analysis import curves, pass_at_k, plot_curves, uncertainty_quantiles, write_report
from trl_shaping.evaluation import evaluate
from trl_shaping.experiments import train

from .logs import write_log


def text_of(page):
    body = page.read_text(encoding="utf-8").partition("<body>")[2].partition("<script")[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def test_measures_by_hand(tmp_path):
    rewards = [1.0] * 5 + [-0.5] * 5 + [-1.0] * 10
    run = write_log(tmp_path, 2, rewards, uncertainty=list(range(20)), metrics={"ears/alpha": 0.5})
    (run / "trainer_state.json").write_text(json.dumps({"log_history": [{"step": 1, "entropy": 2.0}, {"step": 2}]}))
    first = {"reward": -0.375, "uncertainty": 9.5, "length": 0, "accuracy": 0.25, "alpha": 0.5, "entropy": 2}
    assert curves(run).loc[0].to_dict() == first
    table = uncertainty_quantiles(run, steps=1)
    assert table.index[0] == "80% to 100%"
    assert table.to_numpy().tolist() == [[0, 0, 1, 4], [0, 0, 1, 4], [0, 0.5, 0.5, 4], [0.25, 0.75, 0, 4], [1, 0, 0, 4]]
    assert list(pass_at_k(run, last_share=0.5)) == pytest.approx([0.25, 0.3, 0.35, 0.4])


def test_what_a_run_lacks_is_left_out(tmp_path):
    run = write_log(tmp_path / "_odd $x^$ <b>", 2, [1.0, 0, 0, 0], name="mine", notes={"correctness": None})
    assert [axes.get_title() for axes in plot_curves(run).axes] == ["Reward before shaping", "Length (tokens)"]
    page = write_report(run, tmp_path / "report.html").read_text(encoding="utf-8")
    page = page.partition('<script id="plotly">')[0]
    assert [word for word in ("Pass@k", "by uncertainty", "<b>") if word in page] == []


@pytest.mark.slow
def test_a_run_of_100000_rollouts_gives_a_page_under_10_mb(tmp_path):
    rng = random.Random(0)
    pool = ["".join(rng.choices(string.printable + '<"答案', k=length)) for length in (500, 2000, 20_000) * 9]
    run = write_log(tmp_path, 50, [1.0, 0.0] * 1000, lambda: rng.choices(pool, [20, 5, 1] * 9, k=2000))
    page = write_report(run, tmp_path / "report.html")
    assert 1e6 < page.stat().st_size < 10e6
    assert '"total":25000' in page.read_text(encoding="utf-8")


def test_a_mistake_is_named(tmp_path, capsys):
    run = str(write_log(tmp_path / "run", 1, [1.0] * 4))
    assert "ends in .html" in error_of(["report", run, "--output", f"{run}/model.safetensors"], capsys)
    assert "no such folder" in error_of(["report", run, "missing", "--output", str(tmp_path / "r.html")], capsys)
    next((tmp_path / "run/rollouts").iterdir()).write_bytes(b"PAR1")
    assert "is not a whole file" in error_of(["report", run, "--output", str(tmp_path / "r.html")], capsys)


def test_the_page_opens_with_scores_and_settings(config_file, tmp_path):
    train(config_file(), method="grpo", output_dir=tmp_path / "grpo")
    train(config_file(), method="ears", ears_decay=3, output_dir=tmp_path / "ears")
    sampling = {"tasks": [str(tmp_path / "data.jsonl")], "max_new_tokens": 4}
    evaluate(sampling, model_name_or_path=tmp_path / "grpo", output_dir=tmp_path / "beside")
    evaluate(sampling, model_name_or_path=tmp_path / "grpo", output_dir=tmp_path / "ears/of-other-weights")
    text = text_of(write_report([tmp_path / "grpo", tmp_path / "ears"], tmp_path / "report.html"))
    held_out, final, differing = re.split("Final accuracy in training|What differs|What they share", text)[:3]
    assert "20 samples of 20 questions at temperature 0.6, in beside" in held_out
    assert re.findall(r"(grpo|ears) \d+\.\d%", held_out) == ["grpo"]
    assert "not of their run's saved weights: ears/of-other-weights." in held_out
    assert "of 4 rollouts in 1 group, at steps 1 to 1" in final
    assert "methods grpo ears (alpha=0.5, decay=3" in differing
    assert "ears_decay" not in differing
    assert "learning_rate" not in differing


@pytest.mark.slow
def test_headings_give_the_counts_and_steps_of_the_run(tmp_path):
    run = write_log(tmp_path / "run", 150, [1.0, 1.0, 1.0, -1.0], uncertainty=[1.0, 2.0, 3.0, 4.0])
    text = text_of(write_report(run, tmp_path / "report.html"))
    assert re.search(r"run 75\.0% [\d.]+ to [\d.]+ 90 of 120 rollouts in 30 groups, at steps 120 to 149", text)
    assert "run, steps 0 to 149 Uncertainty percentile" in text
    assert "smoothed training rollouts: each point is the mean of up to 6 logged steps" in text


@pytest.mark.slow
def test_it_says_in_words_whether_runs_can_be_told_apart(tmp_path):
    rewards = {"grpo": [1.0, 0, 0, 0, 1, 1, 0, 0], "same": [1.0, 1, 0, 0, 0, 1, 0, 0], "better": [1.0] * 7 + [0]}
    runs = [write_log(tmp_path / name, 50, rewards[name]) for name in ("same", "grpo", "better")]
    text = text_of(write_report(runs, tmp_path / "report.html"))
    assert "same cannot be told apart from grpo in accuracy in training. The difference is +0.0 points" in text
    assert "better is above grpo in accuracy in training. The difference is +50.0 points" in text
    assert "with a 95% interval of +41.5 to +58.5 over groups" in text


@pytest.mark.slow
def test_a_sweeps_folder_gives_its_seeds_together_paired_by_held_out_results(tmp_path):
    for method, rights in {"grpo": (4, 5, 6), "ears": (7, 9, 11)}.items():
        for seed, right in enumerate(rights, 1):
            run = write_log(tmp_path / f"sweep/method={method}/seed-{seed}", 10, [1.0] * seed + [0.0] * (16 - seed))
            rows = [
                {"question": f"q{i}", "answer": "1", "completion": rf"\boxed{{{int(i < right)}}}"} for i in range(20)
            ]
            write_jsonl(tmp_path / "rows.jsonl", rows)
            evaluate(completions=str(tmp_path / "rows.jsonl"), output_dir=run / "eval")
    page = write_report(tmp_path / "sweep", tmp_path / "report.html")
    text = text_of(page)
    assert re.search(r"method=ears is above method=grpo in \S+ on rows\S*\. The difference is \+20.0 points", text)
    assert "+7.6 to +32.4 over 3 paired seeds" in text  # gaps of 15, 20 and 25, with t = 4.303
    assert "method=ears 45.0% SD 10.0%, 3 seeds" in text
    assert "Wrong answers are repeated , in 3 of 3 seeds" in text
    data = json.loads(
        page.read_text(encoding="utf-8").partition('type="application/json">')[2].partition("</script")[0]
    )
    (line, _) = next(chart["lines"] for chart in data["charts"] if chart["id"] == "accuracy")
    assert (line["y"][0], line["band"][0][0], line["band"][1][0], len(data["runs"])) == (2 / 16, 1 / 16, 3 / 16, 6)
