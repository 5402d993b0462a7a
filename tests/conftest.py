import json
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from filelock import FileLock
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
_PATH = [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATH))
if "PYTEST_XDIST_WORKER" in os.environ:  # workers that each take every core slow each other down
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_collection_finish():
    from .overhead import skip_repeated_work

    skip_repeated_work()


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


@pytest.fixture(scope="session")
def after_quickstart(tmp_path_factory):
    """A folder with the wheel installed in `site`, where the quickstart has run. All workers share it."""
    from .installing import run_quickstart_from_a_wheel

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "user"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "printed").exists():
            run_quickstart_from_a_wheel(folder)
    return folder


@pytest.fixture
def users_folder(after_quickstart, tmp_path):
    """A working folder that has the quickstart's output, which the test must leave as it was."""
    quickstart = after_quickstart / "runs/quickstart"
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/quickstart").symlink_to(quickstart)
    written = {path: path.stat().st_mtime for path in quickstart.glob("*/model.safetensors")}
    yield tmp_path
    assert {path: path.stat().st_mtime for path in written} == written != {}


@pytest.fixture
def config(config_file):
    """Writes a config and gives the flags that name it."""
    return lambda *args, **overrides: ["--config", str(config_file(*args, **overrides))]


@pytest.fixture
def config_file(model, tmp_path):
    """Writes a config and gives its path. `text` is YAML to add as it is."""
    from . import tiny

    def write(text="", row=None, **overrides):
        rows = [json.dumps({"prompt": f"q{i}"} | (row or {"answer": "A, C"})) for i in range(20)]
        (tmp_path / "data.jsonl").write_text("\n".join(rows))
        values = tiny.settings(tmp_path / "out", max_steps=2) | {
            "model_name_or_path": model,
            "dataset_name": str(tmp_path / "data.jsonl"),
            "reward_funcs": ["set_correctness_reward", "tests.tiny.token_reward"],
        }
        values = {key: value for key, value in (values | overrides).items() if value is not None}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(values) + text)
        return tmp_path / "config.yaml"

    return write


@pytest.fixture
def build(model, tmp_path):
    from trl import GRPOConfig

    from . import tiny

    def build(trainer_class, config_class=GRPOConfig, rewards=tiny.token_reward, settings=None, **kwargs):
        args = config_class(**tiny.settings(tmp_path, **settings or {}))
        return trainer_class(model, rewards, args, **{"train_dataset": tiny.prompts()} | kwargs)

    return build


@pytest.fixture
def vllm(monkeypatch):
    """Gives the settings that train a model through the stand-in."""
    from . import stand_in_vllm

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):  # TRL sets them for vLLM
        monkeypatch.setenv(name, "0")
        monkeypatch.delenv(name)

    with ExitStack() as servers:

        def settings(model, mode, **engine):
            served = stand_in_vllm.LLM(model, **{"logprobs_mode": "processed_logprobs"} | engine)
            stand_in_vllm.install(monkeypatch, served)
            url = servers.enter_context(stand_in_vllm.serving(served)) if mode == "server" else None
            return {"use_vllm": True, "vllm_mode": mode, "vllm_server_base_url": url}

        yield settings
