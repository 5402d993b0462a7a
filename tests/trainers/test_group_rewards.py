"""A group reward is called once for each group, with all of it, wherever the group lies."""

import asyncio
import json
import sys
from collections import Counter
from pathlib import Path

import pytest
from trl import GRPOConfig, GRPOTrainer

from tests import tiny
from tests.processes import on_ranks
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer
from trl_shaping.analysis import read_rollouts
from trl_shaping.rewards import group_reward


def ranks_by_length(prompt, completions):
    """Every third prompt gets equal scores."""
    lengths = [len(text) * (len(prompt) % 3) for text in completions]
    return [float(sum(other < length for other in lengths)) for length in lengths]


def counting(calls):
    @group_reward
    def ranking(prompt, completions, **row):
        calls.append([prompt, len(completions)])
        return ranks_by_length(prompt, completions)

    return ranking


def test_it_is_an_entry_with_a_weight_and_a_column_and_stock_trl_agrees(build, tmp_path):
    calls, advantages = [], []
    for trainer_class, config, logs in (
        (GRPOTrainer, GRPOConfig, {}),
        (ShapedGRPOTrainer, ShapedGRPOConfig, {"log_rollouts": True}),
    ):
        settings = {"max_steps": 1, "reward_weights": [0.5, 1], **logs}
        texts = tiny.scripted(["a", "bbb", "cc", "d"])
        trainer = build(trainer_class, config, [counting(calls), tiny.token_reward], settings, rollout_func=texts)
        trainer.train()
        advantages.append(list(trainer._logs["advantages"]))
        assert trainer.state.log_history[0]["rewards/ranking/unscored_groups"] == 0
    assert (calls[:2], [size for _, size in calls]) == (calls[2:], [4] * 4)
    assert advantages[0] == pytest.approx(advantages[1])
    for (_, prompt), group in read_rollouts(tmp_path).groupby(["group", "prompt"]):
        assert list(group["rewards/ranking"]) == ranks_by_length(prompt, group["completion"])


def test_async_groups_run_side_by_side_and_get_their_row(build):
    barrier, seen = asyncio.Barrier(2), []

    @group_reward
    async def waiting(prompt, completions, hint):
        await asyncio.wait_for(barrier.wait(), 20)
        seen.append(hint == prompt.upper())
        return range(len(completions))

    data = tiny.prompts().map(lambda row: {"hint": row["prompt"].upper(), "unused": 1})
    build(ShapedGRPOTrainer, rewards=waiting, settings={"max_steps": 2}, train_dataset=data).train()
    assert seen == [True] * 4


def test_too_few_scores_are_refused_by_name(build):
    def short(prompt, completions):
        return [1.0]

    with pytest.raises(ValueError, match="'short' returned 1 rewards for 4"):
        build(ShapedGRPOTrainer, rewards=group_reward(short)).train()


def straddling_run(model, folder, trainer_class=ShapedGRPOTrainer, **settings):
    """Each rank has one and a half groups."""
    calls, at_loss = [], []
    sizes = {"per_device_train_batch_size": 6, "per_device_eval_batch_size": 6, "max_steps": 2}
    is_logged = trainer_class is ShapedGRPOTrainer
    args = ShapedGRPOConfig(**tiny.settings(folder, **sizes, **settings, log_rollouts=is_logged))
    trainer = trainer_class(model, counting(calls), args, tiny.prompts(), tiny.prompts(3))
    compute_loss = trainer.compute_loss

    def recording(policy, inputs, **kwargs):
        if trainer.model.training:
            at_loss.extend([trainer.state.global_step, round(value, 4)] for value in inputs["advantages"].tolist())
        return compute_loss(policy, inputs, **kwargs)

    trainer.compute_loss = recording
    trainer.train()
    in_training = len(calls)
    trainer.evaluate()
    result = {"training": calls[:in_training], "evaluation": calls[in_training:], "at_loss": at_loss}
    (folder / f"{args.process_index}.json").write_text(json.dumps(result))


@pytest.mark.slow
def test_two_ranks_call_it_once_for_each_group_that_straddles_them(model, tmp_path):
    on_ranks(2, "-m", __name__, model, tmp_path)
    for name in ("plain", "dynamic"):
        ranks = [json.loads((tmp_path / name / f"{rank}.json").read_text()) for rank in range(2)]
        log = read_rollouts(tmp_path / name)
        together = {key: Counter(tuple(row) for rank in ranks for row in rank[key]) for key in ranks[0]}
        assert together["training"] == Counter((prompt, 4) for prompt in log["prompt"][::4])
        assert together["evaluation"] == Counter((prompt, 4) for prompt in tiny.prompts(3)["prompt"])
        assert all(rank["training"] for rank in ranks)
        logged = Counter((step, round(value, 4)) for step, value in log[["step", "advantage"]].values.tolist() if value)
        assert Counter({key: count for key, count in together["at_loss"].items() if key[1]}) == logged != Counter()
        assert (log["round"].max() > 0) == (name == "dynamic")
        for _, group in log.groupby(["step", "group"]):
            texts = group["completion"].str.replace("|".join([*tiny.TAGS, "<pad>", "<unk>"]), "", regex=True)
            assert (group["reward"].nunique() > 1) == (len(set(ranks_by_length(group["prompt"].iloc[0], texts))) > 1)


if __name__ == "__main__":
    model, folder = sys.argv[1], Path(sys.argv[2])
    straddling_run(model, folder / "plain")
    straddling_run(model, folder / "dynamic", dynamic_sampling=True)
    with pytest.raises(ValueError, match="a group may lie on several ranks"):
        straddling_run(model, folder / "stock", GRPOTrainer)
