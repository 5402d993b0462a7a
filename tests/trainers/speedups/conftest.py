import copy

import pytest
from trl import GRPOConfig, GRPOTrainer

from tests import tiny
from tests.same_update import SETTINGS, assert_same_update, some_equal, trained
from trl_shaping import ShapedGRPOConfig, ShapedGRPOTrainer


@pytest.fixture
def compare(model, tmp_path):
    """Trains with our trainer and with TRL's, asserts the same update, and gives both runs. `change` edits a class."""

    def compare(settings=None, speedups=None, policy=model, reward=some_equal, change=lambda base: base, **kwargs):
        settings = tiny.settings(tmp_path, **SETTINGS | (settings or {}))
        stock = trained(change(GRPOTrainer), copy.deepcopy(policy), reward, GRPOConfig(**settings), **kwargs)
        args = ShapedGRPOConfig(**settings | (speedups or {}))
        ours = trained(change(ShapedGRPOTrainer), policy, reward, args, **kwargs)
        assert_same_update(ours, stock)
        assert max(ours["trained_on"]) <= max(stock["trained_on"])
        return ours, stock

    return compare
