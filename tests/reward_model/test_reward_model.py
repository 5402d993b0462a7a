import json
import math
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import yaml
from datasets import Dataset, concatenate_datasets
from huggingface_hub import ModelCard
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests import tiny
from tests.processes import error_of, on_ranks
from tests.tiny import TEACHERS, reward_settings, targets
from trl_shaping import ProcessRewardConfig, ProcessRewardTrainer
from trl_shaping.cli import main
from trl_shaping.experiments.reward_modelling import build_reward_model_trainer
from trl_shaping.reward_model.backbone import build_model
from trl_shaping.reward_model.scores import head_metrics
from trl_shaping.reward_model.targets import save_targets
from trl_shaping.rewards import GatedProcessReward


@pytest.fixture
def build(model, tmp_path):
    def build(settings=None, data=None, backbone=model, **kwargs):
        args = ProcessRewardConfig(**reward_settings(tmp_path / "out", **settings or {}))
        return ProcessRewardTrainer(model=backbone, args=args, train_dataset=data or targets(), **kwargs)

    return build


def classifier(model):
    """With random heads, so that a prediction depends on its input from the start."""
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(model, num_labels=4)


@torch.no_grad()
def plain_scores(model, tokenizer, rows):
    texts = [f"Question:\n{row['question']}\n\nReasoning:\n{row['reasoning']}\n\nScore:" for row in rows]
    return torch.cat([model(torch.tensor([tokenizer.encode(text)])).logits for text in texts])


class TestLoss:
    def test_sums_over_the_heads_that_have_a_score_and_averages_over_rows(self, build, model):
        rows, start = targets(8), classifier(model)
        assert any(None in scores for scores in rows["scores"])
        errors = [
            (predicted - score) ** 2
            for predictions, row in zip(plain_scores(start, tiny.tokenizer(), rows).tolist(), rows, strict=True)
            for predicted, score in zip(predictions, row["scores"], strict=True)
            if score is not None
        ]
        trainer = build({"max_steps": 1}, rows, start)
        assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(sum(errors) / 8, rel=1e-5)
        assert trainer.train().training_loss == pytest.approx(sum(errors) / 8, rel=1e-5)

    def test_labels_stay_in_float32_where_deepspeed_casts_the_inputs(self, build):
        trainer, labels = build(), torch.tensor([[0.8512]])
        trainer.is_deepspeed_enabled = True
        trainer.accelerator = SimpleNamespace(
            state=MagicMock(**{"deepspeed_plugin.hf_ds_config.dtype.return_value": torch.bfloat16})
        )
        assert trainer._prepare_input(labels).dtype == torch.bfloat16
        assert torch.equal(trainer._prepare_inputs({"labels": labels})["labels"], labels)

    @pytest.mark.parametrize(("stage", "dtype"), [(2, torch.float32), (3, torch.bfloat16)])
    def test_an_adapter_keeps_its_bases_dtype_under_zero3(self, model, tmp_path, stage, dtype):
        args = ProcessRewardConfig(**reward_settings(tmp_path, model_init_kwargs={"dtype": "bfloat16"}))
        args.deepspeed_plugin = SimpleNamespace(zero_stage=stage)
        built, _ = build_model(model, 4, args, LoraConfig(task_type="SEQ_CLS"), None)
        assert {weight.dtype for name, weight in built.named_parameters() if "lora_" in name} == {dtype}

    @pytest.mark.parametrize(("batch", "accumulation"), [(4, 2), (2, 4), (1, 8)])
    def test_does_not_change_with_accumulation(self, build, model, batch, accumulation):
        def trained(batch, accumulation):
            settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
            # Plain SGD, since Adam and clipping hide a gradient's scale. The second step has 5 rows of the 13.
            plain = {"max_steps": 2, "optim": "sgd", "max_grad_norm": 0}
            trainer = build(settings | plain, targets(13), classifier(model))
            trainer.train()
            return [log["loss"] for log in trainer.state.log_history[:2]], trainer.model.state_dict()

        torch.testing.assert_close(trained(batch, accumulation), trained(8, 1), rtol=1e-4, atol=1e-5)


def test_worked_metrics():
    predictions = torch.tensor([[1.0, 0, 5], [2, 0, 5], [3, 0, 5], [9, 0, 5]])
    scores = torch.tensor([[1, 1, math.nan], [3, 2, math.nan], [2, 3, math.nan], [math.nan, 2, math.nan]])
    assert head_metrics(predictions, scores, torch.tensor([1.0, 2, 0]), "abc") == pytest.approx(
        {"mse/a": 2 / 3, "mse_of_mean/a": 5 / 3, "pearson/a": 0.5, "mse/b": 4.5, "mse_of_mean/b": 0.5}
    )


class TestSaving:
    @pytest.mark.parametrize("lora", [False, True])
    @pytest.mark.parametrize("architecture", ["llama", "gpt2", "distilbert"])
    def test_scores_survive(self, build, tmp_path, architecture, lora):
        backbone = tiny.save_backbone(tmp_path / "backbone", architecture)
        peft_config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if lora else None
        settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 4, "learning_rate": 1e-2}
        trainer = build(settings, backbone=backbone, peft_config=peft_config)
        trainer.train()
        rows = targets(5, seed=1)
        expected = torch.tensor(trainer.predict(rows).predictions)
        assert expected.std(0).min() > 1e-4
        trainer.save_model()
        torch.testing.assert_close(torch.tensor(trainer.predict(rows).predictions), expected, rtol=0, atol=0)

        out = tmp_path / "out"
        plain = AutoModelForSequenceClassification.from_pretrained(out)
        close = {"atol": 1e-4, "rtol": 0}
        torch.testing.assert_close(plain_scores(plain, AutoTokenizer.from_pretrained(out), rows), expected, **close)
        assert list(plain.config.id2label.values()) == plain.config.process_reward["teachers"] == TEACHERS
        assert plain.config.process_reward["input_template"] == trainer.args.input_template
        for folder in (out, out / "checkpoint-4", *([out / "adapter"] if lora else [])):
            reward = GatedProcessReward(folder)
            torch.testing.assert_close(reward.head_scores(rows["question"], rows["reasoning"]), expected, **close)
            assert reward.teachers == TEACHERS

    @pytest.mark.parametrize("lora", [False, True])
    def test_a_checkpoint_resumes(self, build, tmp_path, lora):
        def trained(checkpoint):
            settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
            trainer = build(settings, peft_config=LoraConfig() if lora else None)
            trainer.train(resume_from_checkpoint=checkpoint)
            return trainer.predict(targets(3)).predictions

        torch.testing.assert_close(trained(None), trained(str(tmp_path / "out/checkpoint-2")))

    def test_the_reward_builds_the_input_that_training_did(self, build, tmp_path):
        trainer = build({"input_template": "{reasoning} for {question}!", "max_length": 24, "learning_rate": 1e-2})
        trainer.train()
        trainer.save_model()
        rows = Dataset.from_dict({"question": ["q"] * 2, "reasoning": ["so", "ab" * 99], "scores": [[0] * 4] * 2})
        decoded = trainer.processing_class.batch_decode(trainer._tokenized(rows)["input_ids"][:])
        assert decoded == ["so for q!", "ababababababbabab for q!"]
        completions = [f"<think>\n{trace}</think><answer>B</answer>" for trace in rows["reasoning"]]
        scores = GatedProcessReward(tmp_path / "out").head_scores([[{"role": "user", "content": "q"}]] * 2, completions)
        torch.testing.assert_close(scores, torch.tensor(trainer.predict(rows).predictions))

    def test_a_tokenizer_that_has_no_pad_token_and_pads_left(self, build, model, tmp_path):
        tokenizer = tiny.tokenizer()
        tokenizer.pad_token, tokenizer.padding_side = None, "left"
        trainer = build(backbone=classifier(model), processing_class=tokenizer)
        trainer.save_model()
        rows = targets(6)
        scores = GatedProcessReward(tmp_path / "out").head_scores(rows["question"], rows["reasoning"])
        torch.testing.assert_close(scores, plain_scores(trainer.model, tokenizer, rows), atol=1e-4, rtol=0)


def test_saving_for_the_hub_puts_no_adapter_beside_the_merged_model(build, tmp_path):
    build(peft_config=LoraConfig()).save_model(_internal_call=True)  # as `push_to_hub` does
    assert [file.name for file in (tmp_path / "out").glob("*config.json") if "token" not in file.name] == [
        "config.json"
    ]


def test_one_teacher_is_enough(build, tmp_path):
    rows = targets().map(lambda row: {"scores": row["scores"][:1], "teachers": ["only"]})
    trainer = build(data=rows)
    trainer.train()
    trainer.save_model()
    assert "eval_mse/only" in trainer.evaluate(rows)
    paid = GatedProcessReward(tmp_path / "out", gate=None)(rows["question"][:1], rows["reasoning"][:1])
    assert paid == pytest.approx(trainer.predict(rows).predictions[0].tolist(), abs=1e-5)


def test_teachers_are_named_by_the_config_or_numbered(build):
    rows = targets().remove_columns("teachers")
    assert build(data=rows).teachers == ["teacher_1", "teacher_2", "teacher_3", "teacher_4"]
    assert build({"teachers": list("wxyz")}, rows).teachers == list("wxyz")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.rename_column("scores", "score"), "Is 'score' meant to be 'scores'"),
        (lambda rows: rows.map(lambda row: {"scores": row["scores"][:3]}), "Row 1 .* a list of 4 scores"),
        (lambda rows: rows.map(lambda row: {"scores": [math.inf] * 4}), "neither a finite number nor None"),
        (lambda rows: rows.map(lambda row: {"scores": [1.0, math.nan, 1.0, 1.0]}), "from 'short', so its head"),
        (lambda rows: concatenate_datasets([rows, rows.map(lambda _: {"teachers": TEACHERS[::-1]})]), "Row 17 .*heads"),
        (lambda rows: rows.to_iterable_dataset(), "takes a datasets.Dataset"),
    ],
)
def test_bad_data_is_refused_before_the_model_loads(build, change, message):
    with pytest.raises(ValueError, match=message):
        build(data=change(targets()), backbone="/no/such/model")


def test_a_model_without_the_heads_is_refused(build, model):
    for wrong in (AutoModelForCausalLM, AutoModelForSequenceClassification):
        with pytest.raises(ValueError, match="a sequence classifier with num_labels=4"):
            build(backbone=wrong.from_pretrained(model))


class TestCommand:
    @pytest.fixture
    def flags(self, model, tmp_path):
        def write(rows=160, **overrides):
            save_targets(targets(rows), tmp_path, "an embedder")
            config = reward_settings(tmp_path / "out", model_name_or_path=model, dataset_name=str(tmp_path))
            (tmp_path / "config.yaml").write_text(yaml.safe_dump(config | overrides))
            return ["--config", str(tmp_path / "config.yaml")]

        return write

    def test_holds_out_whole_questions(self, flags):
        trainer = build_reward_model_trainer(flags(test_split_size=0.25)[1])
        train, test = (
            {text.split("\n")[1] for text in trainer.processing_class.batch_decode(rows["input_ids"][:])}
            for rows in (trainer.train_dataset, trainer.eval_dataset)
        )
        assert (len(train), len(test), train & test) == (60, 20, set())

    @pytest.mark.slow
    def test_learns_and_reports_on_the_card(self, flags, tmp_path, capsys):
        main(["reward-model", *flags(400, max_steps=250, learning_rate=3e-3, logging_steps=250)])
        results = json.loads((tmp_path / "out/eval_results.json").read_text())
        card, printed = ModelCard.load(tmp_path / "out/README.md"), capsys.readouterr().out
        for teacher in TEACHERS:
            assert results[f"eval_mse/{teacher}"] < results[f"eval_mse_of_mean/{teacher}"] / 2
            row = f"| {teacher} | {results[f'eval_mse/{teacher}']:.4f} |"
            assert row in card.text
            assert row in printed
        assert "trl-shaping" in card.data.tags

    @pytest.mark.slow
    def test_two_ranks_train_the_model_that_one_does(self, flags, tmp_path):
        shared = flags(use_peft=True, optim="sgd", max_grad_norm=0, learning_rate=1e-2, per_device_eval_batch_size=3)
        on_ranks(2, "scripts/train_reward_model.py", *shared, "--per_device_train_batch_size", "4")
        assert (
            torch.load(tmp_path / "out/adapter/training_args.bin", weights_only=False).distributed_state.num_processes
            == 2
        )
        main(["reward-model", *shared, "--output_dir", str(tmp_path / "one")])
        two, one = (json.loads((tmp_path / f"{name}/eval_results.json").read_text()) for name in ("out", "one"))
        names = [name for name in one if "/" in name]
        assert [two[name] for name in names] == pytest.approx([one[name] for name in names], abs=1e-4)
        assert len(names) == 12
        assert AutoModelForSequenceClassification.from_pretrained(tmp_path / "out").score.weight.any()

    def test_mistakes_are_named(self, flags, tmp_path, capsys):
        assert "Did you mean 'reasoning'?" in error_of(["reward-model", *flags(input_template="So {reason}")], capsys)
        assert "targets.parquet" in error_of(["reward-model", *flags(dataset_name=str(tmp_path.parent))], capsys)
        assert "distinct question(s)" in error_of(["reward-model", *flags(2)], capsys)
