import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    folder = os.environ.get("TRL_SHAPING_DATA")
    if not folder:
        pytest.skip("TRL_SHAPING_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from .tiny import save_policy

    return save_policy(tmp_path_factory.mktemp("policy"))


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    from .tiny import save_embedder

    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def reward_model(model, tmp_path_factory):
    from trl_shaping import ProcessRewardConfig, ProcessRewardTrainer

    from .tiny import reward_settings, targets

    args = ProcessRewardConfig(**reward_settings(tmp_path_factory.mktemp("reward-model"), learning_rate=1e-2))
    trainer = ProcessRewardTrainer(model, args, targets())
    trainer.train()
    trainer.save_model()
    return args.output_dir
