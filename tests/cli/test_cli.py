import importlib
import io
import json
import re
import shutil
import subprocess
import sys
from dataclasses import fields

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from tests.processes import ROOT, error_of, launch, run
from tests.trainers.test_trainers import Shorter
from trl_shaping.analysis import replay
from trl_shaping.cli import COMMANDS, main
from trl_shaping.cli.config_commands import ConfigCommand
from trl_shaping.experiments import training
from trl_shaping.experiments.finetuning import build_sft_trainer
from trl_shaping.experiments.training import build_trainer
from trl_shaping.methods import EARS, VANE


def history(tmp_path):
    return json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]


def constant(completions, value=0.0, **kwargs):
    return [value] * len(completions)


def needs_topic(completions, topic, **kwargs):
    return [0.0] * len(completions)


def test_composed_rewards_and_methods_train_evaluate_and_save(config, model, tmp_path):
    rewards = [
        "set_correctness_reward",
        {"name": "tests.cli.test_cli.constant", "weight": 0.5, "value": 4},
        {"name": "tests.cli.test_cli.constant", "value": 10},
        {"name": "get_soft_overlong_punishment", "max_completion_len": 10, "soft_punish_cache": 8},
    ]
    settings = {"method": ["vane", "ears"], "vane_embedding_model": "policy", "eval_strategy": "steps", "eval_steps": 2}
    main(["train", *config(reward_funcs=rewards, **settings), "--ears_alpha", "0.3"])
    first, _, evaluation, _ = history(tmp_path)
    assert (first["rewards/constant/mean"], first["rewards/constant_2/mean"], first["ears/alpha"]) == (4, 10, 0.3)
    overlong = next(value for name, value in first.items() if "overlong" in name.lower() and name.endswith("mean"))
    assert first["reward"] == pytest.approx(-1 + 2 + 10 + overlong)
    assert "vane/semantic_novelty" in first
    assert evaluation["eval_rewards/constant/mean"] == 4
    before, after = (AutoModelForCausalLM.from_pretrained(path).lm_head.weight for path in (model, tmp_path / "out"))
    assert not torch.equal(before, after)


def test_lora_saves_an_adapter(config, tmp_path):
    main(["train", *config(method="ears", use_peft=True)])
    adapter = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    assert any(weight.any() for name, weight in adapter.named_parameters() if "lora_B" in name)


def test_an_overwritten_run_leaves_no_weights_to_mix_with_the_new_ones(config, tmp_path):
    for lora, kept in ((True, "adapter_model"), (False, "model"), (True, "adapter_model")):
        main(["train", *config(use_peft=lora, overwrite_output_dir=True, max_steps=1)])
        assert [file.stem for file in (tmp_path / "out").glob("*.safetensors")] == [kept]
        assert (tmp_path / "out/config.json").exists() != (tmp_path / "out/adapter_config.json").exists()


@pytest.mark.slow
def test_accelerate_launches_the_script_on_two_ranks(config, tmp_path):
    # `--multi_gpu` with `use_cpu` gives real gloo ranks, where a MULTI_CPU config would silently run one process.
    # Each rank gets half a group.
    launch(2, "--multi_gpu", "scripts/train.py", *config(method="ears", per_device_train_batch_size=2))
    assert history(tmp_path)[0]["ears/alpha"] == 0.5
    replayed = replay(tmp_path / "out", {"own": "own"})
    assert (list(replayed.rollouts.groupby(["step", "prompt"]).size()), replayed.summary["max_change"]["own"]) == (
        [4, 4],
        0,
    )
    assert torch.load(tmp_path / "out/training_args.bin", weights_only=False).generation_batch_size == 4


def test_flags_take_lists_and_mappings(config, monkeypatch):
    reward = "{name: VANEReward, base_reward: [{name: set_correctness_reward, weight: 2}], balance: 1, weight: 5e-1}"
    built = []
    monkeypatch.setattr(training, "train_and_save", lambda trainer: built.append(trainer) or trainer)
    main(["train", *config(), "--reward_funcs", reward, "--method", "tests.trainers.test_trainers.Shorter", "ears"])
    (trainer,) = built
    assert [type(method) for method in trainer.methods] == [Shorter, EARS]
    assert (trainer.reward_weights.tolist(), trainer.reward_funcs[0].reward_weights) == ([0.5], [2])


def test_yaml_scalars_mean_what_they_say(config_file):
    text = "eval_strategy: no\nears_max_advantage: 1e1\nears_decay: .inf\nvane_clamp_novelty: yes\nvane_balance: 1\n"
    trainer = build_trainer(config_file(text, method=["vane", "ears"], run_name=7, use_cpu=None, bf16=None))
    assert trainer.methods == (VANE(balance=1, clamp_novelty=True), EARS(decay=float("inf"), max_advantage=10))
    assert (trainer.eval_dataset, trainer.args.run_name) == (None, "7")


def test_a_model_with_no_chat_template_gets_string_prompts(config_file, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base", ignore=shutil.ignore_patterns("chat_template*"))
    trainer = build_trainer(config_file(model_name_or_path=str(base), dataset_name="number_sets"))
    assert trainer.train_dataset[0]["prompt"].endswith("\nAssistant:")


def test_a_single_file_is_never_evaluated_on_its_training_prompts(config_file):
    trainer = build_trainer(config_file(eval_strategy="steps", test_split_size=0.2))
    train_prompts, test_prompts = set(trainer.train_dataset["prompt"]), set(trainer.eval_dataset["prompt"])
    assert (len(train_prompts), len(test_prompts), train_prompts & test_prompts) == (16, 4, set())


def test_a_finished_run_is_resumed_or_overwritten_only_when_asked(config, tmp_path, capsys):
    flags = config(save_strategy="steps", save_steps=2)
    main(["train", *flags])
    assert "already holds a run" in error_of(["train", *flags], capsys)
    main(["train", *flags, "--resume_from_checkpoint", "true", "--max_steps", "3"])
    assert [log["step"] for log in history(tmp_path) if "reward" in log] == [1, 2, 3]
    main(["train", *flags, "--overwrite_output_dir", "--max_steps", "1"])
    assert history(tmp_path)[-1]["step"] == 1


@pytest.mark.parametrize(
    ("overrides", "flags", "message"),
    [
        ({"ears_alpah": 1}, [], "'ears_alpah'. Did you mean 'ears_alpha'?"),
        ({}, ["--learning_rat", "1"], "'--learning_rat'. Did you mean '--learning_rate'?"),
        ({}, ["stray.yaml"], "--config FILE"),
        ({"method": "eras"}, [], "'eras'. Did you mean 'ears'?"),
        ({"method": "tests.tiny.TAGS"}, [], "not a ShapingMethod"),
        ({"vane_errors": "penalise"}, [], "'penalise'. Did you mean 'penalize'?"),
        ({"reward_funcs": ["set_corectness_reward"]}, [], "Did you mean 'set_correctness_reward'?"),
        ({"reward_funcs": ["tests.tiny.token_rewad"]}, [], "Did you mean 'token_reward'?"),
        ({"reward_funcs": ["no_such_module.reward"]}, [], "No module named 'no_such_module'"),
        ({"reward_funcs": [{"name": "set_correctness_reward", "wieght": 2}]}, [], "'wieght'. Did you mean 'weight'?"),
        ({"reward_funcs": [{"name": "VANEReward", "base_reward": "accuracy_reward", "wieght": 2}]}, [], "'weight'?"),
        ({"reward_funcs": [{"name": "set_correctness_reward", "weight": "half"}]}, [], "must be a finite number"),
        ({"reward_funcs": [{"nmae": "set_correctness_reward"}]}, [], "the key 'name'"),
        (
            {"reward_funcs": [{"name": "get_soft_overlong_punishment", "soft_punish_cache": 4}]},
            [],
            "missing a required argument",
        ),
        ({"reward_funcs": None}, [], "reward_funcs is not set"),
        ({"reward_weights": [1.0]}, [], "2 reward_funcs but 1 reward_weights"),
        ({"reward_funcs": [{"name": "set_correctness_reward", "weight": 2}], "reward_weights": [1.0]}, [], "both"),
        ({"row": {"answr": "A"}}, [], "Is 'answr' meant to be 'answer'?"),
        ({"row": {"answr": "A"}, "reward_funcs": ["vane_set_reward"]}, [], "Is 'answr' meant to be 'answer'?"),
        (
            {"row": {"topics": "A"}, "reward_funcs": "tests.cli.test_cli.needs_topic"},
            [],
            "'topics' meant to be 'topic'?",
        ),
        ({"row": {"answer": "42"}}, [], "cannot grade row 1"),
        ({"dataset_name": "number_set"}, [], "Did you mean 'number_sets'?"),
        ({"per_device_train_batch_size": 400}, [], "takes 100 prompts, but the data has only 20"),
        ({"num_generations": 3}, [], "divisible by num_generations"),
        ({"max_steps": 2.5}, [], "'max_steps' must be a whole number"),
        ({"text": "max_steps: 5\n"}, [], 'duplicate key "max_steps"'),
        ({"max_steps": "ten"}, [], "'max_steps' must be a whole number"),
        ({"use_peft": "perhaps"}, [], "'use_peft' cannot be 'perhaps'"),
        ({"method": {"name": "ears", "alpha": 1}, "ears_alpha": 0.3}, [], "alpha=1, but ears_alpha is 0.3"),
        ({"text": "beta:\n"}, [], "'beta' has no value"),
        ({"text": "beta: [\n"}, [], "not valid YAML"),
        ({"method": "ears", "scale_rewards": "batch"}, [], "no meaning with EARS"),
        ({"model_name_or_path": "/no/such/model"}, [], "Cannot load the model"),
    ],
)
def test_a_mistake_stops_the_run_before_a_model_loads(config, capsys, monkeypatch, overrides, flags, message):
    monkeypatch.setattr("trl.GRPOTrainer.__init__", lambda *args, **kwargs: pytest.fail("a model was loaded"))
    assert message in error_of(["train", *config(**overrides), *flags], capsys)


def test_a_misspelt_command_is_named(capsys):
    assert "Did you mean 'train'?" in error_of(["trian"], capsys)


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_imports_nothing_heavy(command):
    output = run(sys.executable, "-X", "importtime", "-m", "trl_shaping", *command, "--help")
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines() if line.startswith("import time")}
    assert "usage: trl-shaping" in output
    assert "argparse" in imported
    assert not imported & {"torch", "trl", "transformers", "datasets", "numpy"}


@pytest.mark.parametrize("name", [name for name, (_, run) in COMMANDS.items() if isinstance(run, ConfigCommand)])
def test_help_gives_each_of_our_settings_with_its_own_text(capsys, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "1000")
    main([name, "--help"])
    shown = dict(re.findall(r"^  --(\w+) +(\S.*)$", capsys.readouterr().out.replace("\n    ", " "), re.MULTILINE))
    types = importlib.import_module(f"trl_shaping.{COMMANDS[name][1].module}").SETTINGS
    ours = {
        field.name: field.metadata["help"]
        for kind in types
        for field in fields(kind)
        if any(field.name in vars(c).get("__annotations__", ()) for c in kind.__mro__ if "trl_shaping" in c.__module__)
    }
    assert {key: text for key, text in shown.items() if key != "config"} == ours != {}


@pytest.mark.slow
@pytest.mark.parametrize("lines", [0, 1])
def test_a_reader_that_stops_early_gets_no_traceback(tmp_path, lines):
    # With these long paths, 200 jobs print more than a pipe holds.
    folder = tmp_path.joinpath(*["x" * 200] * 4)
    sweep = {"output_dir": str(folder), "grid": {"max_steps": list(range(1, 200 if lines else 2))}}
    (tmp_path / "sweep.json").write_text(json.dumps(sweep))
    command = [sys.executable, "-m", "trl_shaping", "sweep", "--config", tmp_path / "sweep.json", "--dry_run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=ROOT) as process:
        for _ in range(lines):
            assert b"max_steps=1/" in process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_a_character_that_the_output_cannot_encode_is_printed_as_an_escape(tmp_path, monkeypatch):
    (tmp_path / "sums.csv").write_text("question,answer\nWhat is √9?,3\n", encoding="utf-8")
    output = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output, encoding="latin-1"))
    main(["data", str(tmp_path / "sums.csv")])
    assert rb"What is \u221a9?" in output.getvalue()


@pytest.mark.parametrize(
    ("command", "key"), [("eval", "use_vllm"), ("traces", "teachers"), ("reward-model", "max_length")]
)
def test_every_command_lists_all_its_keys(capsys, command, key):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help-all"])
    assert f"--{key}" in capsys.readouterr().out


class TestSFT:
    def flags(self, config, **overrides):
        return config(reward_funcs=None, num_generations=None, max_completion_length=None, **overrides)

    @pytest.mark.parametrize(
        ("row", "target"),
        [
            ({"answer": ["A", "C"]}, "<think></think>\n<answer>A, C</answer><end>"),
            ({"answer": 7, "reasoning": "3 + 4"}, "<think>3 + 4</think>\n<answer>7</answer><end>"),
            ({"completion": " as it is"}, " as it is<end>"),
        ],
    )
    def test_only_the_target_is_trained_on(self, config, row, target):
        trainer = build_sft_trainer(self.flags(config, row=row)[1])
        labels = next(iter(trainer.get_train_dataloader()))["labels"][0]
        assert trainer.processing_class.decode(labels[labels != -100]) == target

    def test_learns_and_saves(self, config, tmp_path):
        main(["sft", *self.flags(config, max_steps=20, learning_rate=1e-2)])
        logs = history(tmp_path)
        assert logs[-2]["loss"] < logs[0]["loss"] / 2
        assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.model_type == "llama"
