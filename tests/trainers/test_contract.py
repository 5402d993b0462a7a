"""How stock TRL's private members act, as far as the trainers rely on it."""

import ast
import inspect
import os
import re
import tomllib

import pytest
import torch
import trl
from trl import GRPOConfig, GRPOTrainer

from tests import tiny
from tests.processes import ROOT
from trl_shaping import EARSTrainer
from trl_shaping._utils.patching import patched
from trl_shaping.trainers import contract


def spy(trainer, name, calls):
    method = getattr(trainer, name)

    def recording(*args, **kwargs):
        calls.append((name, args, kwargs, result := method(*args, **kwargs)))
        return result

    setattr(trainer, name, recording)


@pytest.fixture(scope="module")
def stock(model, tmp_path_factory):
    """A stock trainer after one step and one save, and each call of a private method, in the order they ended."""
    settings = tiny.settings(tmp_path_factory.mktemp("stock"), max_steps=1, save_strategy="steps", save_steps=1)

    def reward(completions, log_extra, **kwargs):
        log_extra("text", completions)
        return tiny.token_reward(completions=completions, **kwargs)

    trainer, calls = GRPOTrainer(model, reward, GRPOConfig(**settings), tiny.prompts()), []
    for name in contract.METHODS:
        spy(trainer, name, calls)
    trainer.train()
    return trainer, {name: (args, kwargs, result) for name, args, kwargs, result in calls}


def test_the_declared_range_is_the_one_that_is_tested():
    assert contract.SUPPORTED_TRL in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = contract.SUPPORTED_TRL.removeprefix("trl>=").partition(",")[0]
    assert f"OLDEST_TRL := {oldest}\n" in (ROOT / "Makefile").read_text()
    assert trl.__version__ == os.environ.get("EXPECTED_TRL", trl.__version__)


def test_each_method_is_called_and_each_attribute_is_there(stock):
    trainer, calls = stock
    assert set(calls) == set(contract.METHODS) - {"_tool_call_loop"}  # test_agents.py has tools
    contract.require_attributes(trainer, [*contract.ATTRIBUTES, *contract.LOOP_ATTRIBUTES])
    steps = [name for name in calls if name in ("_generate", "_calculate_rewards", "_generate_and_score_completions")]
    assert steps == ["_generate", "_calculate_rewards", "_generate_and_score_completions"]


def test_generate_gives_unpadded_prompts_completions_and_tool_masks_first(stock):
    trainer, calls = stock
    (prompts,), _, result = calls["_generate"]
    assert result[0] == trainer._tokenizer(prompts)["input_ids"]
    assert all(not set(ids[:-1]) & set(trainer.eos_token_ids) for ids in result[1])
    assert result[2] is None


def test_rewards_have_a_column_for_each_function_and_nan_for_none(stock):
    trainer, calls = stock
    expected = [[torch.nan if (score := tiny.score(ids)) is None else score] for ids in calls["_generate"][2][1]]
    torch.testing.assert_close(calls["_calculate_rewards"][2], torch.tensor(expected), equal_nan=True)
    assert (trainer.reward_func_names, trainer.reward_weights.tolist()) == (["reward"], [1])


def test_a_batch_is_in_the_order_of_its_groups_and_its_advantages_are_logged(stock):
    trainer, calls = stock
    (rows,), _, batch = calls["_generate_and_score_completions"]
    assert rows == [rows[0]] * 4 + [rows[4]] * 4
    assert batch["advantages"].tolist() == list(trainer._logs["advantages"])
    kept = [
        ids[mask.bool()].tolist() for ids, mask in zip(batch["completion_ids"], batch["completion_mask"], strict=True)
    ]
    assert kept == calls["_generate"][2][1]


def test_metrics_are_lists_whose_means_are_logged(stock):
    trainer, _ = stock
    trainer.model.train()
    trainer._metrics["train"]["own"] += [1.0, 2.0]
    trainer.log({})
    assert trainer.state.log_history[-1]["own"] == 1.5
    assert "frac_reward_zero_std" in trainer.state.log_history[0]


def test_the_sampler_draws_each_epochs_order_when_it_is_iterated(stock):
    first, second = stock[0]._get_train_sampler(), stock[0]._get_train_sampler()
    next(iter(second))
    assert list(first) != (second_epoch := list(first)) == list(second) == second_epoch


def test_the_state_file_is_written_after_the_random_state(stock, monkeypatch):
    trainer, seen = stock[0], []
    monkeypatch.setattr(trainer.state, "global_step", 7)
    monkeypatch.setattr(trainer, "_save_rng_state", lambda folder: seen.extend(os.listdir(folder)))
    trainer._save_checkpoint(trainer.model, None)
    assert {"model.safetensors", "optimizer.pt", "scheduler.pt"} <= set(seen)
    assert "trainer_state.json" in set(os.listdir(f"{trainer._get_output_dir(None)}/checkpoint-7")) - set(seen)


@pytest.mark.parametrize("name", contract.METHODS)
@pytest.mark.parametrize(("stand_in", "message"), [(None, "has no"), (lambda self, other: None, "takes")])
def test_a_release_without_a_method_is_refused_before_a_model_loads(monkeypatch, name, stand_in, message):
    monkeypatch.setattr(GRPOTrainer, name, stand_in)
    with pytest.raises(RuntimeError, match=rf"TRL {trl.__version__} .*({message} {name}|{name} {message})"):
        EARSTrainer("no/such-model", tiny.token_reward)


def private_names(tree):
    """(name, whether it is defined here, whether its owner is `self`) for each use of a private member."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_self = ast.unparse(node.value) == "self"
            uses = [(node.attr, is_self and isinstance(node.ctx, ast.Store), is_self)]
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            uses = [(node.name, True, True)]
        elif isinstance(node, ast.ClassDef):
            targets = (getattr(part, "targets", None) or [getattr(part, "target", None)] for part in node.body)
            uses = [(getattr(target, "id", ""), True, True) for target, *_ in targets]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("replaced", "getattr", "is_customised"):
            names = [
                *(word.arg or "" for word in node.keywords),
                *(getattr(arg, "value", "") for arg in node.args[1:2]),
            ]
            uses = [(name, False, False) for name in names if isinstance(name, str)]
        else:
            continue
        yield from (use for use in uses if re.match(r"_[a-z]", use[0]))


def test_the_contract_lists_every_private_member_that_the_source_uses():
    if not hasattr(trl, "AsyncGRPOTrainer"):
        pytest.skip("needs TRL 1.20")
    module = contract.async_trl()
    kinds = (GRPOTrainer, GRPOConfig, module.AsyncGRPOTrainer, module.AsyncRolloutLoop, module.AsyncRolloutWorker)
    sources = {inspect.getsource(base) for kind in kinds for base in kind.__mro__ if base.__module__.startswith("tr")}
    of_libraries = {
        name for source in sources for name, is_defined, _ in private_names(ast.parse(source)) if is_defined
    }
    used = set()
    for file in (ROOT / "trl_shaping").rglob("*.py"):
        for node in ast.parse(file.read_text()).body:
            is_subclass = any(
                re.search("Trainer|Loop|Config", ast.unparse(base)) for base in getattr(node, "bases", ())
            )
            used |= {name for name, _, is_self in private_names(node) if is_subclass or not is_self}
    listed = set(re.findall(r'"(_[a-z]\w+)"', inspect.getsource(contract)))
    assert len(used & of_libraries) > 25
    assert sorted(used & of_libraries ^ listed) == []


def test_a_stand_in_for_a_missing_member_is_refused():
    with pytest.raises(AttributeError, match="has no 'renamed'"), patched(trl, renamed=1):
        pass
    assert not hasattr(trl, "renamed")


def test_a_release_without_an_attribute_is_refused(model, tmp_path, monkeypatch):
    init = GRPOTrainer.__init__
    monkeypatch.setattr(GRPOTrainer, "__init__", lambda self, *a, **k: init(self, *a, **k) or delattr(self, "_logs"))
    with pytest.raises(RuntimeError, match=r"has no _logs\. Install a supported release"):
        EARSTrainer(model, tiny.token_reward, GRPOConfig(**tiny.settings(tmp_path)), tiny.prompts())
