"""One grammar for methods, wherever one is named."""

import pytest
from trl import GRPOConfig

from tests import tiny
from trl_shaping import EARSConfig, ShapedGRPOTrainer
from trl_shaping.analysis import replay
from trl_shaping.experiments import train
from trl_shaping.experiments.training import build_trainer
from trl_shaping.methods import EARS, build_method

SPELLINGS = [
    {"name": "ears", "alpha": 1},
    "{name: ears, alpha: 1}",
    {"name": "trl_shaping.methods.EARS", "alpha": 1},
    {"name": EARS, "alpha": 1},
    EARS(alpha=1),
]


@pytest.mark.parametrize("entry", SPELLINGS, ids=str)
def test_each_spelling_gives_the_same_method_everywhere(build, config_file, entry):
    assert build_method(entry) == EARS(alpha=1)
    assert build_trainer(config_file(), method=entry).methods == (EARS(alpha=1),)
    assert build(ShapedGRPOTrainer, methods=[entry, "grpo"]).methods == (EARS(alpha=1),)


def test_replay_takes_them_too(config_file, tmp_path):
    train(config_file(), method=SPELLINGS[0], max_steps=1)
    choices = dict(zip("abcde", SPELLINGS, strict=True)) | {"ears": "ears", "plain": ["grpo", "dapo"]}
    changes = replay(tmp_path / "out", choices).summary["max_change"]
    assert list(changes < 1e-6) == [True] * 5 + [False] * 2


def test_the_configs_keys_fill_in_what_an_entry_does_not_give(build):
    trainer = build(ShapedGRPOTrainer, EARSConfig, settings={"ears_decay": 0}, methods=[SPELLINGS[0]])
    assert trainer.methods == (EARS(alpha=1, decay=0),)


def test_dapo_leaves_the_arguments_as_they_were_for_the_next_trainer(model, tmp_path):
    args = GRPOConfig(**tiny.settings(tmp_path, num_iterations=2))
    clips = [
        ShapedGRPOTrainer(model, tiny.token_reward, args, tiny.prompts(), methods=[name]).epsilon_high
        for name in ("dapo", "grpo")
    ]
    assert clips == [0.28, 0.2]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("eras", "Did you mean 'ears'"),
        ({"name": "ears", "alpah": 1}, "Did you mean 'alpha'"),
        ({"name": "grpo", "alpha": 1}, "Unknown grpo argument 'alpha'"),
        ({"name": EARS(), "alpha": 1}, "already built"),
        ({"alpha": 1}, "the key 'name'"),
        (["vane", "ears"], "A method is a name"),
    ],
)
def test_a_mistake_is_named(entry, message):
    with pytest.raises(ValueError, match=message):
        build_method(entry)
