"""An agent through `train`, `preview`, `eval`, `compare`, the report and a sweep's plan."""

import json
from statistics import fmean

import pytest
from datasets import Dataset

from tests import agent, tiny
from tests.files import write_jsonl
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import read_rollouts, write_report
from trl_shaping.analysis.plots import plot_differences
from trl_shaping.cli import main
from trl_shaping.evaluation import compare, evaluate
from trl_shaping.experiments import preview, train, warm_start
from trl_shaping.experiments.sweeps.user_code import _dotted_paths
from trl_shaping.runs.sweep_plan import read_plan
from trl_shaping.sampling import LocalModel


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return str(warm_start(dataset_name="corridor", output_dir=tmp_path_factory.mktemp("corridor")))


@pytest.fixture
def keys(start, tmp_path):
    return tiny.settings(tmp_path / "run", max_steps=1, max_completion_length=20, **agent.LIMITS) | {
        "model_name_or_path": start,
        "dataset_name": agent.write_rooms(tmp_path),
        "environment_factory": "tests.agent.Corridor",
        "reward_funcs": ["tests.agent.progress_reward"],
    }


class TestEpisodes:
    def test_greedy_ones_are_those_of_stock_trl(self, start, tmp_path):
        metrics, saved = agent.evaluated_episodes(start, tmp_path)
        expected = agent.trainers_greedy_episodes(start, tmp_path)
        assert {one["prompt"][0]["content"]: (one["messages"], one["reward"]) for one in saved} == expected
        rewards = [reward for _, reward in expected.values()]
        turns = [sum(message["role"] == "assistant" for message in messages) for messages, _ in expected.values()]
        assert len(set(rewards)) > 1
        assert metrics.to_dict() == pytest.approx(
            {"pass@1": rewards.count(1) / len(rewards), "reward": fmean(rewards), "turns": fmean(turns)}
            | {"failed_calls": 0}
        )

    def test_failed_calls_are_counted(self, start, tmp_path):
        factory = {"name": "tests.agent.Corridor", "jammed": 0}
        metrics, saved = agent.evaluated_episodes(start, tmp_path, environment_factory=factory, max_new_tokens=60)
        failed = [sum("jammed" in str(message.get("content")) for message in one["messages"]) for one in saved]
        assert metrics["failed_calls"] == pytest.approx(fmean(failed))
        assert max(failed) > 0

    def test_a_stopped_evaluation_ends_as_an_unbroken_one(self, start, tmp_path, monkeypatch):
        sampling = {"temperature": 1, "num_samples": 2, "batch_size": 16}
        (tmp_path / "whole").mkdir()
        whole = agent.evaluated_episodes(start, tmp_path / "whole", **sampling)
        generate = LocalModel.generate

        def until_a_batch_is_saved(*args):
            if (tmp_path / "eval/samples/rooms.jsonl").exists():
                raise KeyboardInterrupt
            return generate(*args)

        monkeypatch.setattr(LocalModel, "generate", until_a_batch_is_saved)
        with pytest.raises(KeyboardInterrupt):
            agent.evaluated_episodes(start, tmp_path, **sampling)
        monkeypatch.undo()
        assert agent.evaluated_episodes(start, tmp_path, **sampling)[1] == whole[1]
        with pytest.raises(ValueError, match="another max_tool_calling_iterations"):
            agent.evaluated_episodes(start, tmp_path, max_tool_calling_iterations=2, **sampling)
        with pytest.raises(ValueError, match="another grader"):
            agent.evaluated_episodes(start, tmp_path, grader="tests.tiny.token_reward", **sampling)

    def test_an_environments_own_reward_is_the_grader_and_equal_rows_are_each_played(self, start, tmp_path):
        rows = write_jsonl(tmp_path / "same.jsonl", [{"prompt": "a0 ", "answer": "1"}] * 3)
        keys = {"model_name_or_path": start, "tasks": rows, "max_new_tokens": 20, "output_dir": tmp_path / "eval"}
        table = evaluate(environment_factory=agent.OwnCorridor, correct_threshold=0.7, **keys).set_index("metric")
        assert table["value"][["pass@1", "reward"]].tolist() == pytest.approx([1, 0.7])
        assert len((tmp_path / "eval/samples/same.jsonl").read_text().splitlines()) == 1 + 3
        with pytest.raises(ValueError, match="whose environment has get_reward"):
            evaluate(environment_factory=agent.Corridor, grader="environment", **keys)

    def test_plain_tools_with_a_built_in_grader(self, start, tmp_path, capsys):
        rows = write_jsonl(tmp_path / "golds.jsonl", [{"prompt": prompt, "answer": "7"} for prompt in agent.PROMPTS])
        flags = f"--tasks {rows} --tools tests.agent.left --max_new_tokens 20 --output_dir {tmp_path}/eval"
        main(["eval", "--model_name_or_path", start, *flags.split()])
        assert "failed_calls" in capsys.readouterr().out
        metrics = json.loads((tmp_path / "eval/results.json").read_text())["tasks"]["golds"]["metrics"]
        assert metrics["pass@1"]["value"] == 0 < metrics["turns"]["value"] - 1


def test_a_trained_agent_is_evaluated_only_with_its_tools_and_then_compared_and_reported(keys, start, tmp_path, capsys):
    train(keys, method="gigpo", log_rollouts=True, save_strategy="steps", save_steps=1)
    run = tmp_path / "run"
    assert max(map(len, read_rollouts(run)["turn_rewards"])) > 1
    plain = {"tasks": "sums", "max_questions": 1, "max_new_tokens": 2, "output_dir": tmp_path / "plain"}
    for checkpoint in (run, run / "checkpoint-1"):
        with pytest.raises(ValueError, match="was trained with tools"):
            evaluate(model_name_or_path=checkpoint, **plain)
    assert len(evaluate(model_name_or_path=run, tools=["[]"], **plain))
    with pytest.raises(ValueError, match="needs environments"):
        evaluate(model_name_or_path=run, tools=[], grader="tests.agent.progress_reward", **plain)

    after, _ = agent.evaluated_episodes(str(run), run)
    before, _ = agent.evaluated_episodes(start, tmp_path)
    table = compare({"grpo": tmp_path / "eval", "gigpo": run / "eval"}).set_index(["setting", "metric"])
    assert table.loc["gigpo"]["difference"].to_dict() == pytest.approx((after - before).to_dict())
    main(["compare", str(tmp_path / "eval"), str(run / "eval"), "--metrics", "turns"])
    assert f"| {after['turns']:.3f} " in capsys.readouterr().out
    drawn = plot_differences(table.xs("turns", level="metric", drop_level=False).reset_index()).axes[0].lines[0]
    assert list(drawn.get_xdata()) == pytest.approx([after["turns"] - before["turns"]])
    page = write_report(run, tmp_path / "report.html").read_text()
    assert "<th>failed calls</th>" in page
    assert f"{100 * after['turns']:.1f}%" not in page

    (run / "run.json").unlink()  # as in a stock run
    with pytest.raises(ValueError, match="was trained with tools"):
        evaluate(model_name_or_path=run / "checkpoint-1", **plain)


def test_an_environment_may_give_the_prompts_and_the_reward(keys):
    keys = {key: value for key, value in keys.items() if key not in ("dataset_name", "reward_funcs")}
    keys["environment_factory"] = agent.OwnCorridor
    assert train(keys).state.log_history[0]["reward"] == pytest.approx(0.7)
    assert preview(keys, num_prompts=2).rewards["mean"].to_dict() == pytest.approx({"OwnCorridor": 0.7})


def test_preview_plays_episodes(keys):
    result = preview(keys, num_prompts=4, log_rollouts=True, log_uncertainty=True)
    assert result.best.reward > result.worst.reward
    assert result.winning_replies == []


def test_several_environments_and_a_rollout_func(keys, config_file, tmp_path):
    rows = [{"prompt": prompt, "environment": "ab"[row % 2]} for row, prompt in enumerate(agent.PROMPTS)]
    factories = {"a": "tests.agent.Corridor", "b": {"name": "tests.agent.Corridor", "jammed": 1}}
    trainer = train(keys, dataset_name=write_jsonl(tmp_path / "two.jsonl", rows), environment_factory=factories)
    assert trainer.environment_factories["b"]()._jammed == 1
    assert list(_dotted_paths({"environment_factory": factories})) == ["tests.agent.Corridor"] * 2
    trainer = train(config_file(), rollout_func=tiny.scripted(["ab", "abc"]))
    assert trainer.state.log_history[0]["completions/mean_length"] == 3.5


def test_all_mistakes_in_the_keys_are_named_at_once(keys):
    mistakes = {"tools": ["left"], "environment_factory": {"name": "tests.agent.Corridor", "jamed": 1}}
    with pytest.raises(ValueError, match=r"(?s)must be a dotted path.*'jammed'\?.*Unknown rollout_func"):
        train(keys, rollout_func="tests.agent.missing", **mistakes)


def test_a_sweep_evaluates_an_agent_as_it_was_trained(keys):
    del keys["output_dir"]
    sweep = {"output_dir": "out", "grid": {"method": ["gigpo"]}, "train": keys, "eval": {"tasks": ["rooms.jsonl"]}}
    config = read_plan(sweep, {}).runs[0].jobs[-1].config
    assert (
        config.items() >= {"environment_factory": "tests.agent.Corridor", "max_new_tokens": 20, **agent.LIMITS}.items()
    )


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        (["right left", "middle"], [0.25, 0.25, 0]),
        (["middle middle left middle", "left"], [0.5, 0, 0]),
        (["unknown left", "unknown", "middle right"], [0.25, 0, 0.5, 0]),
    ],
    ids=["two calls", "four calls", "failed and async calls"],
)
def test_each_call_pays_the_turn_that_made_it(tmp_path, turns, expected):
    policy, tokenizer = tiny.tool_user(tiny.save_policy(tmp_path / "policy", max_position_embeddings=4096))
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": "a0 b1 c2 ="}]}] * 2)
    sizes = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 900}
    args = ShapedGRPOConfig(**tiny.settings(tmp_path, log_rollouts=True, **sizes))
    trainer = ShapedGRPOTrainer(
        policy, agent.progress_reward, args, rows, processing_class=tokenizer, environment_factory=agent.Corridor
    )
    call = '<tool_call>\n{"name": "%s", "arguments": {}}\n</tool_call>'
    first, *later = ("\n".join(call % name for name in turn.split()) for turn in turns)
    tiny.script_turns(trainer, iter([["done", first], *([text] for text in later), ["done"]]))
    trainer.train()
    assert list(map(list, read_rollouts(tmp_path)["turn_rewards"])) == [[0], expected]
