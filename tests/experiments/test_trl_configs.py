"""A config of `trl grpo` runs unchanged, and all of a config's mistakes are reported at once."""

import json
from dataclasses import MISSING, fields

import pytest
import transformers
from transformers import TrainerCallback
from trl.scripts.grpo import make_parser

from tests import tiny
from tests.files import write_jsonl
from tests.processes import error_of
from trl_shaping._utils.mistakes import Mistakes
from trl_shaping._utils.settings import read_settings
from trl_shaping.cli import main
from trl_shaping.experiments import sweep, train
from trl_shaping.experiments.training import SETTINGS, build_trainer


def test_every_key_of_trls_dataclasses_is_taken_with_its_default():
    declared = [field for kind in make_parser().dataclass_types for field in fields(kind) if field.init]
    defaults = {
        field.name: field.default_factory() if field.default is MISSING else field.default for field in declared
    }
    mistakes = Mistakes()
    read_settings(SETTINGS, defaults | {"model_name_or_path": "m", "dataset_name": "d"}, {}, mistakes)
    assert mistakes.messages == []


@pytest.fixture
def folders(tmp_path):
    """Two data sets as `datasets.load_dataset` reads them."""
    for name, count in (("a", 30), ("b", 10)):
        (tmp_path / name).mkdir()
        for split in ("train", "test"):
            rows = [{"prompt": f"{name} {split} {row}", "solution": "1", "other": name} for row in range(count)]
            write_jsonl(tmp_path / name / f"{split}.jsonl", rows)
    return str(tmp_path / "a"), str(tmp_path / "b")


def test_a_mixture_in_trls_form(config_file, folders):
    mixture = [{"path": path, "columns": ["prompt", "solution"], "fraction": 1} for path in folders]
    file = config_file(datasets=mixture, reward_funcs=["math_correctness_reward", "get_soft_overlong_punishment"])
    whole = build_trainer(file).train_dataset
    assert (whole.column_names, len(whole)) == (["prompt", "solution"], 20)
    assert len(build_trainer(file, test_split_size=float("0.05")).train_dataset) == 19
    trainer = train(file, test_split_size=0.1, eval_strategy="steps", eval_steps=2)
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (18, 2)
    assert "eval_rewards/soft_overlong_punishment_reward/mean" in trainer.state.log_history[-2]


@pytest.mark.parametrize("is_mixture", [False, True])
def test_a_stream(config_file, folders, is_mixture):
    data = {"dataset_name": folders[0], "dataset_streaming": True, "eval_strategy": "steps", "max_eval_samples": 2}
    if is_mixture:
        data = {"datasets": [{"path": path} for path in folders], "streaming": True}
    trainer = train(config_file(reward_funcs=["tests.tiny.token_reward", "math_correctness_reward"], **data))
    assert (trainer.state.global_step, hasattr(trainer.train_dataset, "__len__")) == (2, False)


def test_a_reward_model_comes_first(config_file, model, tmp_path):
    transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(
        tmp_path / "rm"
    )
    tiny.tokenizer().save_pretrained(tmp_path / "rm")
    train(config_file(reward_model_name_or_path=str(tmp_path / "rm"), reward_weights=[3, 2, 1]))
    weights = json.loads((tmp_path / "out/run.json").read_text())["reward_weights"]
    assert weights == {"rm": 3, "set_correctness_reward": 2, "token_reward": 1}


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step >= self.step


def test_callbacks_are_named_with_their_arguments(config_file):
    assert train(config_file(callbacks=[{"name": f"{__name__}.StopAt", "step": 1}])).state.global_step == 1


WRONG = {
    "torch_dtype": "float32",
    "system_prompt": "Be brief.",
    "max_prompt_length": 512,
    "learning_rate": "fast",
    "method": "eras",
    "callbacks": [{"name": f"{__name__}.StopAt", "stepp": 1}],
    "reward_funcs": [{"name": "regex_reward", "pattern": "("}, {"name": "think_format_rewad", "only_if": "nothing"}],
}
SAID = [
    "'torch_dtype'. Here it is 'dtype'.",
    "'system_prompt'. It belongs in dataset_options",
    "'max_prompt_length'.\n",
    "'learning_rate' must be a number",
    "Did you mean 'ears'",
    "Did you mean 'step'",
    "is no regular expression",
    "Did you mean 'think_format_reward'",
    "names 'nothing'",
]


def test_all_mistakes_are_reported_at_once(config, capsys):
    printed = error_of(["train", *config(**WRONG, ears_top_k=1)], capsys)
    assert [words for words in [*SAID, "top_k must be", "There are 10 mistakes"] if words not in printed] == []


def test_a_sweeps_dry_run_reports_them_too(config_file, tmp_path, capsys):
    plan = {"output_dir": str(tmp_path / "sweep"), "train": str(config_file(**WRONG))}
    plan |= {"grid": {"beta": [0]}, "eval": {"task": "sums"}}
    training, evaluation = sweep(plan, dry_run=True).itertuples()
    assert [words for words in SAID if words not in training.reason] == []
    assert (evaluation.state, "Did you mean 'tasks'" in evaluation.reason) == ("cannot run", True)
    (tmp_path / "sweep.yaml").write_text(json.dumps(plan))
    with pytest.raises(SystemExit, match="1"):
        main(["sweep", "--config", str(tmp_path / "sweep.yaml"), "--dry_run"])
    assert "Here it is 'dtype'" in capsys.readouterr().out
