"""The report's controls, in Chromium."""

import math
import shutil

import pytest
import torch
from datasets import Dataset
from playwright.sync_api import expect, sync_playwright
from trl import GRPOTrainer

from tests import episodes, tiny
from trl_shaping import EARSConfig, EARSTrainer, ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import read_rollouts, write_report
from trl_shaping.functional import grpo_advantages
from trl_shaping.rewards import set_correctness_reward

from .histories import rewards, write_state
from .logs import write_log
from .test_stock_folders import write_agent_run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")]

MARKUP = "</script><script>window.ran=1</script><img src=x onerror='window.ran=1'><b>bold</b> &amp; $data <!--"
PROMPTS = [f"<h1>{MARKUP}", "Which are even?\nA. 2\r\nB. 3", "A third"]
REWARDS = [1.0, 0.0, 0.0, 1.0] * 3


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Two runs meet three prompts at each of three steps, in different orders. The second misorders one prompt."""
    folder, runs = tmp_path_factory.mktemp("runs"), {}
    for shift, name in enumerate(["grpo", f"vane {MARKUP}"]):
        prompts = [PROMPTS[(row // 4 + shift) % 3] for row in range(12)]
        advantages = [0.1, 0.5, -1.0, 0.9, *REWARDS[4:]] if shift else REWARDS
        texts = [f"{name} wrote this"] * 12
        runs[name] = write_log(folder / str(shift), 3, REWARDS, prompt=prompts, completion=texts, advantage=advantages)
    return write_report(runs, folder / "report.html")


@pytest.fixture
def tab(browser):
    """An empty tab. Whatever a test opens in it must raise no error, fetch nothing and run none of the users' text."""
    page, faults, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: requests.append(request.url.partition(":")[0]))
    yield page
    assert (faults, set(requests) - {"data"}, page.evaluate("window.ran")) == ([], {"file"}, None)
    page.close()


@pytest.fixture
def page(tab, report):
    tab.goto(report.as_uri())
    return tab


def shows(page, run, status):
    """The controls, the status line and the table all agree."""
    expect(page.locator("#status")).to_contain_text(status)
    assert page.input_value("#run").startswith(run)
    assert page.locator("#group .completion").first.text_content().startswith(run)


def test_back_reload_and_a_link_all_give_the_same_group(page, browser, report):
    page.click("#next")
    page.select_option("#run", index=1)
    shows(page, "vane", "1 of 9: step 0, group 0.")  # where that run had the same prompt
    page.go_back()
    shows(page, "grpo", "2 of 9: step 0, group 1.")
    page.go_forward()
    page.fill("#from", "2")
    shows(page, "vane", "1 of 3: step 2, group 0.")
    page.reload()
    shows(page, "vane", "1 of 3: step 2, group 0.")
    link = page.locator("#status a").evaluate("(link) => link.href")
    page.goto("about:blank")
    page.go_back()
    shows(page, "vane", "1 of 3: step 2, group 0.")
    (other := browser.new_page()).goto(link)
    shows(other, "vane", "1 of 3: step 2, group 0.")
    other.close()


def test_a_pasted_prompt_is_found_and_followed_over_runs_and_steps(page):
    page.focus("#search")
    page.keyboard.insert_text(PROMPTS[1].upper())
    shows(page, "grpo", "1 of 3: step 0, group 1.")
    page.check("#beside")
    page.locator(".visits").first.get_by_role("link", name="2").click()
    expect(page.locator(".panel h3")).to_have_text(["grpo, step 2", f"vane {MARKUP}, step 2"])


def test_a_wrong_answer_above_a_right_one_is_filtered_and_marked(page):
    page.select_option("#filter", "misordered")
    expect(page.locator("#status")).to_have_text("No group matches.")
    page.select_option("#run", index=1)
    expect(page.locator("#status")).to_contain_text("1 of 3")
    expect(page.locator(".misordered .verdict")).to_have_text(["right, below a wrong one", "wrong, above a right one"])


def test_each_filter_keeps_only_its_groups(tab, tmp_path):
    rewards, plain = [1.0, 0.5, 0.0, 0.0] * 4 + [1.0] * 4, [1.0, 0.2, -0.6, -0.6] * 4 + [0.0] * 4
    flipped, inverted, both = [1.0, -0.2, -0.6, -0.6], [0.2, 1.0, -0.6, -0.6], [1.0, -0.9, -0.6, -0.6]
    advantages = [*plain[:4], *flipped, *inverted, *both, *plain[-4:]]
    run = write_log(tmp_path / "run", 1, rewards, plain_advantage=plain, advantage=advantages)
    tab.goto(write_report(run, tmp_path / "report.html").as_uri())
    for name, groups in {"all": [0, 1, 2, 3, 4], "mixed": [0, 1, 2, 3], "flipped": [1, 3], "inverted": [2, 3]}.items():
        tab.select_option("#filter", name)
        for place, group in enumerate(groups):
            tab.fill("#position", str(place))
            expect(tab.locator("#status")).to_contain_text(f"{place + 1} of {len(groups)}: step 0, group {group}.")


def test_markup_stays_text_and_the_page_fits_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator("#group pre").text_content() == PROMPTS[0]
    page.locator("#chart-accuracy").hover()
    expect(page.locator("#chart-accuracy .hoverlayer")).to_contain_text(f"vane {MARKUP} : 0.5")
    assert page.locator("b, img, #group h1").count() == 0
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")


def test_ranks_and_weights_explain_the_advantages_that_ears_trained_on(tab, build, tmp_path):
    texts = ["<answer>A, B</answer>", "so <answer>A</answer>", "<answer>C</answer>", "x<answer>B, A</answer>"]
    data = {"train_dataset": Dataset.from_dict({"prompt": ["q"] * 2, "answer": ["A, B"] * 2})}
    settings = {"max_steps": 1, "log_rollouts": True}
    build(EARSTrainer, EARSConfig, set_correctness_reward, settings, rollout_func=tiny.scripted(texts), **data).train()
    tab.goto(write_report(tmp_path, tmp_path / "report.html").as_uri())
    shown = {
        name: list(map(float, tab.locator(f"#group td[data-label='{name}']").all_text_contents()))
        for name in ("uncertainty", "uncertainty rank", "weight", "shaped advantage")
    }
    logged = read_rollouts(tmp_path).head(4)
    assert len(set(shown["uncertainty"])) == 4
    assert shown["uncertainty rank"] == list(logged["uncertainty"].rank(ascending=False))
    weights = [math.exp(-0.5 * rank) for rank in shown["uncertainty rank"]]
    assert shown["weight"] == pytest.approx([weight / sum(weights) for weight in weights], abs=0.005)
    assert shown["shaped advantage"] == pytest.approx(list(logged["advantage"]), abs=0.005)


def test_no_table_of_three_runs_is_cut_off(tab, tmp_path):
    rewards, uncertainty = [1.0, 0.0] * 4, [float(rank) for rank in range(8)]
    runs = [write_log(tmp_path / name, 150, rewards, uncertainty=uncertainty) for name in ("grpo", "ears", "vane")]
    report = write_report(runs, tmp_path / "report.html")
    for width in (390, 1200):
        tab.goto("about:blank")
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto(report.as_uri())
        hidden = tab.locator(".scrolls").evaluate_all("(all) => all.map((box) => box.scrollWidth - box.clientWidth)")
        assert set(hidden) == {0}


@pytest.fixture(params=[1280, 390])
def opened(request, tab, tmp_path):
    """Shows the report of some runs, and gives the page's width."""

    def opened(runs):
        tab.set_viewport_size({"width": request.param, "height": 800})
        tab.goto(write_report(runs, tmp_path / "report.html").as_uri())
        tab.wait_for_function(f"() => document.documentElement.scrollWidth <= {request.param}")
        return request.param

    return opened


def test_a_search_says_what_the_filter_hides(tab, opened, tmp_path):
    opened(write_log(tmp_path / "run", 2, [1.0, 0, 0, 0] + [0.0] * 4, prompt=["mixed"] * 4 + ["all wrong"] * 4))
    tab.fill("#search", "all wrong")
    expect(tab.locator("#status")).to_contain_text("No group matches. The filter or the steps hide 2 that contain")
    tab.get_by_role("link", name="Show them").click()
    expect(tab.locator("#status")).to_contain_text("1 of 2: step 0, group 1.")


def test_vanes_notes_follow_each_rollouts_numbers_and_the_advantage_is_in_view(tab, opened, tmp_path):
    rewards, novelty = torch.tensor([[1.0, 1, 0, 0]]), torch.tensor([[-0.5, 0.25, -0.5, 0.25]])
    shaped = rewards + 2 * (2 * rewards - 1) * novelty  # 0, 1.5, 1 and -0.5
    columns = {"novelty": novelty, "shaped_reward": shaped, "advantage": grpo_advantages(shaped)}
    columns |= {f"rewards/a_side_reward_with_a_long_name_{n}": novelty for n in range(6)}
    width = opened(
        write_log(tmp_path / "run", 1, rewards[0].tolist(), **{k: v[0].tolist() for k, v in columns.items()})
    )
    right, _, wrong, _ = tab.locator(".completion .note").all_text_contents()
    assert right == (
        "Its reward of 1.00 is above the group's mean of 0.50. There VANE adds a multiple of the novelty, which is "
        "negative here. Shaping lowered it to 0.00. It was trained against."
    )
    assert wrong == (
        "Its reward of 0.00 is below the group's mean of 0.50. There VANE subtracts a multiple of the novelty, which "
        "is negative here. Shaping raised it to 1.00. It was reinforced."
    )
    box, panel = (tab.locator(part).first.bounding_box() for part in ("td[data-label='shaped advantage']", ".panel"))
    assert box["x"] + box["width"] <= panel["x"] + panel["width"] <= width


def test_seeds_sources_and_verdicts_are_shown_as_text(tab, opened, tmp_path):
    runs = {
        f"{name}/seed-{seed}": write_log(
            tmp_path / f"{len(name)}-{seed}", 20, REWARDS[seed:] + REWARDS[:1] * seed, source=[MARKUP] * 12
        )
        for name in ("grpo", "<b>mine")
        for seed in (1, 2)
    }
    opened(runs)
    expect(tab.locator("#verdicts")).to_contain_text("<b>mine cannot be told apart from grpo")
    expect(tab.locator("figcaption", has_text=f"{MARKUP}: Accuracy")).to_be_visible()
    expect(tab.locator("#chart-accuracy .js-fill")).to_have_count(2)
    tab.locator("#diagnosis summary").first.click()
    expect(tab.locator("#diagnosis .next").first).to_be_visible()
    assert tab.locator("b, img").count() == 0


def test_a_stock_run_with_and_without_its_completions(tab, opened, build, tmp_path):
    (trainer := build(GRPOTrainer, settings={"log_completions": True})).train()
    trainer.save_state()
    opened(tmp_path)
    expect(tab.locator(".why")).to_have_text("This is another trainer's log, and it gives these advantages.")
    expect(tab.locator("td[data-label='advantage']")).to_have_count(4)
    shutil.rmtree(tmp_path / "completions")
    opened(tmp_path)
    expect(tab.locator("#status")).to_have_text("This run saved no rollouts.")
    expect(tab.locator("#chart-entropy .trace")).to_have_count(1)


def test_an_episode_is_shown_turn_by_turn_and_a_teacher_is_named(tab, opened, build, model, tmp_path):
    playing = {"train_dataset": episodes.data(), "rollout_func": episodes.rollout}
    for method, why in (("gigpo", "Each turn was trained on"), ({"name": "distill", "teacher": model}, "Distill then")):
        settings = {"max_steps": 1, "log_rollouts": True}
        build(ShapedGRPOTrainer, ShapedGRPOConfig, episodes.turn_reward, settings, methods=[method], **playing).train()
        opened(tmp_path)
        expect(tab.locator(".why")).to_contain_text(why)
        expect(tab.locator(".why")).not_to_contain_text("The advantages are GRPO's")
        prompt = tab.locator("#group pre").text_content()
        played = [episodes.episode(prompt, number) for number in range(4)]
        assert tab.locator(".observation").all_text_contents() == [turn[0] for turns in played for turn in turns[1:]]
        if method == "gigpo":
            shown = [float(text.rpartition(" ")[2]) for text in tab.locator(".turn").all_text_contents()]
            assert shown == pytest.approx(
                [value for turns in episodes.gigpo_by_hand(prompt) for value in turns], abs=0.006
            )


def test_the_contents_lead_to_the_curves_the_cause_and_the_warnings(tab, opened, tmp_path):
    curves = rewards(accuracy=lambda at: 0.72 - 0.38 * at, **{"<b>long": lambda at: 0.5 + 0.5 * at})
    write_state(tmp_path / "run", **curves, kl=lambda at: 1e7 if at == 1 else 0.01)
    write_state(tmp_path / "run/checkpoint-500").write_text("{")
    opened(tmp_path / "run")
    for title in ("Reward: accuracy", "Reward: <b>long", "KL from the reference model", "Gradient norm"):
        expect(tab.locator("figure", has_text=title).locator(".trace")).to_have_count(1)
    assert tab.evaluate("document.getElementById('chart-kl').layout.yaxis.type") == "log"
    tab.locator("#contents").get_by_role("link", name="Diagnosis").click()
    expect(tab.locator(".headline")).to_be_in_viewport()
    expect(tab.locator(".headline")).to_contain_text("Likeliest cause: a reward gains")
    expect(tab.locator(".rewards tr").last).to_contain_text("<b>long")
    expect(tab.locator(".warning")).to_contain_text("checkpoint-500")
    assert tab.locator("b").count() == 0


def test_the_contents_keep_the_chosen_group(page):
    page.click("#next")
    page.locator("#contents").get_by_role("link", name="Training").click()
    shows(page, "grpo", "2 of 9: step 0, group 1.")


def test_ears_is_explained_only_as_it_acted(tab, tmp_path):
    notes = {"methods": [{"name": "ears", "sources": ["a"]}], "scale_rewards": "none"}
    columns = {"uncertainty": [1.0, 2, 3, 4] * 2, "source": list("aaaabbbb")}
    run = write_log(tmp_path / "run", 1, REWARDS[:8], metrics={"ears/alpha": 0.5}, notes=notes, **columns)
    tab.goto(write_report(run, tmp_path / "report.html").as_uri())
    expect(tab.locator(".why")).to_contain_text("It measures each reward from that mean.")
    tab.click("#next")
    expect(tab.locator(".why")).to_have_text("The advantages are GRPO's.")
    expect(tab.locator("td[data-label='weight']")).to_have_count(0)


def test_a_turns_sign_flip_is_found(tab, tmp_path):
    turns = [[{"observation": "o", "text": "t", "length": 1}] * 2] * 8
    plain = [1.0, -1.0, -1.0, 1.0] * 2
    by_turn = [[value, value] for value in plain[:7]] + [[1.0, -0.5]]
    columns = {"transcript": turns, "turn_rewards": by_turn, "turn_advantages": by_turn}
    run = write_log(tmp_path / "run", 1, plain, **columns)
    tab.goto(write_report(run, tmp_path / "report.html").as_uri())
    tab.select_option("#filter", "flipped")
    expect(tab.locator("#status")).to_contain_text("1 of 1: step 0, group 1.")


def test_a_stock_agents_calls_are_shown(tab, model, tmp_path):
    write_agent_run(model, tmp_path)
    tab.goto(write_report(tmp_path, tmp_path / "report.html").as_uri())
    expect(tab.locator("#group .completion").first).to_contain_text('"name": "double"')
