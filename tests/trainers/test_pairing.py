"""A config that its trainer would ignore stops the run before the first step."""

from dataclasses import dataclass

import pytest
from trl import GRPOConfig, GRPOTrainer, RLOOConfig
from trl.experimental.gmpo import GMPOConfig

from tests import tiny
from trl_shaping import EARSConfig, EARSTrainer, ShapedGRPOConfig, ShapedGRPOTrainer, VANEConfig


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (EARSConfig, {}, "ignore its method. Use trl_shaping.EARSTrainer"),
        (VANEConfig, {}, "ignore its method. Use trl_shaping.VANETrainer"),
        (ShapedGRPOConfig, {"dynamic_sampling": True}, "ignore dynamic_sampling. Use trl_shaping.ShapedGRPOTrainer"),
    ],
)
def test_stock_trl_refuses_our_settings(build, config, settings, message):
    with pytest.raises(ValueError, match=message):
        build(GRPOTrainer, config, settings=settings)


def test_also_after_one_of_our_trainers_has_had_the_config(build, model):
    args = build(EARSTrainer, EARSConfig).args
    assert args.get_process_log_level() > 0
    with pytest.raises(ValueError, match="ignore its method"):
        GRPOTrainer(model, tiny.token_reward, args, tiny.prompts())


@pytest.mark.parametrize("config", [GMPOConfig, RLOOConfig])
def test_our_trainer_refuses_the_config_of_another(build, config):
    with pytest.raises(ValueError, match=f"is for {config.__name__[:4]}Trainer"):
        build(ShapedGRPOTrainer, config)


def test_a_users_subclass_and_settings_that_change_nothing_are_taken(build):
    @dataclass
    class Own(GRPOConfig):
        note: str = "mine"

    assert build(EARSTrainer, Own).args.note == "mine"
    assert type(build(GRPOTrainer, ShapedGRPOConfig).args) is ShapedGRPOConfig
