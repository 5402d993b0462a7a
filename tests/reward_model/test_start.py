"""New heads start from a ridge fit, and training does not end worse than it began."""

import random

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification

from tests import tiny
from trl_shaping import ProcessRewardConfig, ProcessRewardTrainer
from trl_shaping.experiments import train_reward_model
from trl_shaping.reward_model import similarity_targets, start
from trl_shaping.reward_model.model_card import results_table
from trl_shaping.reward_model.ridge import ridge_fit
from trl_shaping.tasks.worked import careless_items, teacher_items

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def cosines(count, seed=0):
    """Near 0.9, and varying by 0.02."""

    def narrowed(row):
        return {"scores": [0.88 + 0.04 * score for score in row["scores"][:2]], "teachers": row["teachers"][:2]}

    return tiny.targets(count, seed).map(narrowed)


def errors_beside_the_mean(trainer, rows):
    metrics = trainer.evaluate(rows)
    return [metrics[f"eval_mse/{head}"] / metrics[f"eval_mse_of_mean/{head}"] for head in trainer.teachers]


@pytest.mark.parametrize("has_bias", [True, False])
def test_the_least_safe_penalty_halves_a_rule_on_features_that_vary_equally(has_bias):
    features = torch.cartesian_prod(*[torch.tensor([-1.0, 1])] * 3).repeat(8, 1)
    scores = features @ torch.tensor([1.0, -2, 0]) + 5 * has_bias
    weights, bias = ridge_fit(features, scores, torch.arange(64), has_bias)
    assert [*weights, bias] == pytest.approx([0.5, -1, 0, 5 * has_bias], abs=1e-4)


def test_a_feature_that_hardly_varies_cannot_make_a_huge_score():
    features = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    weights, _ = ridge_fit(features * torch.tensor([1, 1e-3]), features.sum(1), torch.arange(500), has_bias=True)
    assert weights.abs().max() < 1  # an exact fit would have 1,000


def test_the_fit_does_not_learn_noise_that_a_questions_rows_share():
    generator = torch.Generator().manual_seed(0)
    features, scores = torch.randn(30, 28, generator=generator), torch.randn(30, generator=generator)

    def weight_size(questions):
        return ridge_fit(features.repeat(4, 1), scores.repeat(4), questions, has_bias=True)[0].norm()

    # On new features, which have unit variance, the size of the weights is the std of the predictions.
    assert weight_size(torch.arange(30).repeat(4)) < weight_size(torch.randperm(120, generator=generator)) / 2


def test_a_sample_keeps_the_rows_of_a_teacher_with_few(monkeypatch):
    monkeypatch.setattr(start, "MOST_ROWS", 10)
    scores = torch.ones(500, 2)
    scores[3:, 1] = torch.nan
    sample = start.row_sample(scores, seed=0)
    assert (len(set(sample)), sample[:3]) == (10, [0, 1, 2])


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "distilbert"])
def test_the_start_beats_the_mean(tmp_path, architecture, lora):
    backbone = tiny.save_backbone(tmp_path / "backbone", architecture)
    args = ProcessRewardConfig(**tiny.reward_settings(tmp_path / "out"))
    peft_config = LoraConfig(target_modules="all-linear") if lora else None
    trainer = ProcessRewardTrainer(backbone, args, cosines(200), peft_config=peft_config)
    assert max(errors_beside_the_mean(trainer, cosines(100, seed=1))) < 0.8


@pytest.mark.parametrize("held_out", [None, "rows", "mapping"])
def test_training_that_does_harm_is_undone(model, tmp_path, caplog, held_out):
    rows = cosines(20, seed=1)
    settings = tiny.reward_settings(tmp_path, learning_rate=0.1, save_strategy="steps", save_steps=3)
    held = {None: None, "rows": rows, "mapping": {"a": rows, "b": rows}}[held_out]
    trainer = ProcessRewardTrainer(model, ProcessRewardConfig(**settings), cosines(90), held)
    before = {name: weight.clone() for name, weight in trainer.model.state_dict().items()}
    trainer.train()
    assert f"on the {'held-out' if held else 'training'} rows" in caplog.text
    for kept in (trainer.model, AutoModelForSequenceClassification.from_pretrained(tmp_path / "checkpoint-3")):
        torch.testing.assert_close(kept.state_dict(), before, rtol=0, atol=0)


def test_training_that_helps_is_kept(model, tmp_path):
    args = ProcessRewardConfig(**tiny.reward_settings(tmp_path, max_steps=10))
    classifier = AutoModelForSequenceClassification.from_pretrained(model, num_labels=2)
    trainer = ProcessRewardTrainer(classifier, args, cosines(90), cosines(20, seed=1))
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before / 2


def test_a_head_that_is_no_better_than_the_mean_is_named():
    metrics = {"eval_mse/a": 0.0002, "eval_mse_of_mean/a": 0.0004, "eval_mse/b": 0.0004, "eval_mse_of_mean/b": 0.0004}
    text = results_table(["a", "b", "unscored"], metrics)
    assert "0.50 times" in text
    assert text.count("no better than") == text.count("the head 'b' is no better than") == 1


@pytest.mark.examples
@pytest.mark.parametrize(
    ("backbone", "limit"), [(MINILM, {}), ("HuggingFaceTB/SmolLM2-135M-Instruct", {"max_steps": 2})]
)
def test_ninety_rows_are_enough_for_a_pretrained_backbone(tmp_path, backbone, limit):
    def traces(items):
        return [(f"{item.question}\n{' '.join(item.options)}", item.reasoning) for item in items[:100]]

    weak = {}
    for seed in range(4):
        for question, trace in traces(careless_items("number_sets", random.Random(seed))):
            weak.setdefault(question, []).append(trace)
    teachers = {f"t{seed}": dict(traces(teacher_items("number_sets", random.Random(seed)))) for seed in (1, 2)}
    rows = similarity_targets(weak, teachers, MINILM)
    rows.select(range(90)).to_parquet(tmp_path / "rows.parquet")
    settings = {"dataset_name": str(tmp_path / "rows.parquet"), "output_dir": str(tmp_path / "out"), **limit}
    trainer = train_reward_model(model_name_or_path=backbone, save_strategy="no", **settings)
    assert max(errors_beside_the_mean(trainer, Dataset.from_dict(rows[94:]))) < 1
