"""Real models on real data."""

import contextlib
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.files import read_jsonl
from tests.processes import ROOT
from trl_shaping.answers.identity import answer_reader
from trl_shaping.cli import main
from trl_shaping.embeddings import SentenceEmbedder
from trl_shaping.experiments.self_check import reference
from trl_shaping.functional import has_signal, inverted_groups
from trl_shaping.methods import VANE
from trl_shaping.rollouts.gather import gather_groups
from trl_shaping.rollouts.record import Rollouts
from trl_shaping.rollouts.scoring import Scoring

pytestmark = pytest.mark.examples

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def test_smollm2_trains_with_ears_on_mctaco_from_the_committed_configs(data, tmp_path):
    configs, local = ROOT / "configs/smollm2", ["--dataset_path", str(data / "multi_answer/mctaco")]
    with contextlib.chdir(tmp_path):
        main(["sft", "--config", str(configs / "mctaco_sft.yaml"), *local, "--max_steps", "2"])
        # Two steps do not teach the format, so an arbitrary reward makes the rollouts differ.
        rewards = ["--reward_funcs", "set_correctness_reward", "think_answer_format_reward", "tests.tiny.token_reward"]
        main(["train", "--config", str(configs / "mctaco_ears.yaml"), *local, *rewards, "--max_steps", "2"])
    output = tmp_path / "runs/smollm2/mctaco-ears"
    logs = json.loads((output / "trainer_state.json").read_text())["log_history"][:-1]
    assert [log["ears/alpha"] for log in logs] == [0.5, 0]
    assert max(log["shaping/max_advantage"] for log in logs) > 0
    assert AutoModelForCausalLM.from_pretrained(output).num_parameters() > 130e6


def test_minilm_inverts_some_real_groups_unless_novelty_is_clamped(data):
    rows = [row for row in read_jsonl(data / "outputs/qwen_math_cot_100x8.jsonl") if len(set(row["score"])) == 2]
    texts, embed = [text for row in rows for text in row["response"]], SentenceEmbedder(MINILM)
    rewards = torch.tensor([row["score"] for row in rows]).float()
    blank = [None] * len(texts)
    rollouts = Rollouts(
        group_size=8, needs=VANE().needs, prompts=blank, texts=texts, golds=blank, scores=rewards.view(-1, 1)
    )
    groups = gather_groups(
        rollouts,
        Scoring({"score": 1.0}),
        read_answer=answer_reader("math"),
        groups_to_shape=lambda groups: has_signal(groups.rewards),
        embed=lambda rows: embed([texts[row] for row in rows]),
    )
    signals = zip(rewards.tolist(), (row["pred"] for row in rows), groups.embeddings.tolist(), strict=True)
    expected = torch.tensor([reference.vane(*group) for group in signals])
    assert torch.equal(inverted_groups(rewards, VANE().shape_rewards(groups)), inverted_groups(rewards, expected))
    inverted = [inverted_groups(rewards, VANE(clamp_novelty=clamp).shape_rewards(groups)) for clamp in (False, True)]
    assert (len(rows), inverted[0].sum(), inverted[1].sum()) == (10, 1, 0)
