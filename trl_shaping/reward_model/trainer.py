"""Training the process reward model (EARS, Algorithm 1)."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate.utils import is_peft_model
from datasets import Dataset, concatenate_datasets
from huggingface_hub import ModelCard, ModelCardData
from pandas import Series
from peft import PeftConfig
from torch import Tensor
from transformers import AutoTokenizer, EvalPrediction, PreTrainedModel, PreTrainedTokenizerBase, set_seed
from transformers.trainer_utils import HubStrategy, PredictionOutput
from transformers.utils.quantization_config import QuantizationConfigMixin
from trl.trainer.base_trainer import _BaseTrainer
from trl.trainer.utils import disable_dropout_in_model

from .._utils.errors import InputError
from ..runs.checkpoints import saving_whole
from ..runs.resumable import ResumableTrainer
from ..tasks.prompts import question_of
from .backbone import build_model, context_window
from .checkpoint import Description, load_reward_model
from .config import ProcessRewardConfig
from .inputs import InputEncoder, padded_batch
from .model_card import model_card
from .scores import find_teachers, head_metrics, read_scores, squared_error
from .start import FrozenModel, row_sample

logger = logging.getLogger(__name__)

Batch = dict[str, Tensor]
Tags = str | list[str] | None


class ProcessRewardTrainer(ResumableTrainer, _BaseTrainer):
    """Trains the process reward model, which has one regression head for each teacher.

    The loss sums the squared errors over the heads, and averages over the rows. New heads start from a ridge fit on the
    frozen backbone. If training ends with a higher loss than it began with, the model goes back to its start. That is
    judged on `eval_dataset`, or on the training rows if there is none.

    Args:
        model: The name of a backbone, or a sequence classifier with one label for each teacher, which keeps its heads.
        args: The settings.
        train_dataset: Rows of `question`, `reasoning` and `scores`, and optionally `teachers`. A score of None or NaN
            masks that head for that row.
        eval_dataset: Such rows, or a mapping of names to them.
        processing_class: The tokenizer. By default it is the model's.
        compute_metrics: Its results are logged beside each head's error and correlation.
        peft_config: Trains an adapter and the heads, whatever its `task_type`.
        quantization_config: Loads a backbone that is given by name with this quantisation.
        **trainer_kwargs: The other arguments of transformers' `Trainer`.
    """

    # `compute_loss` divides by the rows of the whole step, so transformers must not divide again.
    loss_is_scaled_for_ga = True
    _name = "ProcessReward"
    _tag_names: ClassVar[list[str]] = ["trl", "trl-shaping", "process-reward"]

    def __init__(
        self,
        model: str | PreTrainedModel,
        args: ProcessRewardConfig | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | Mapping[str, Dataset] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        peft_config: PeftConfig | None = None,
        quantization_config: QuantizationConfigMixin | None = None,
        **trainer_kwargs: object,
    ) -> None:
        args = args or ProcessRewardConfig("process-reward-model")
        if not isinstance(args, ProcessRewardConfig):
            raise InputError(f"args must be a ProcessRewardConfig, but got {type(args).__name__}.")
        teachers = find_teachers(train_dataset, args.teachers)
        # `find_teachers` has refused a missing data set.
        assert train_dataset is not None
        scores = read_scores(train_dataset, teachers)
        self._train_means = scores.nanmean(0)
        for teacher, mean in zip(teachers, self._train_means, strict=True):
            if mean.isnan():
                raise InputError(f"No training row has a score from '{teacher}', so its head would stay untrained.")

        set_seed(args.seed)
        model, has_new_heads = build_model(model, len(teachers), args, peft_config, quantization_config)
        # A pushed checkpoint's adapter would be applied a second time, on top of the merged model.
        if is_peft_model(model):
            args.hub_strategy = HubStrategy.END
        if args.disable_dropout:
            disable_dropout_in_model(model)
        tokenizer = processing_class or AutoTokenizer.from_pretrained(
            model.config.name_or_path,
            revision=args._loading_options.get("revision"),
            trust_remote_code=args.trust_remote_code,
        )
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        limits = (args.max_length, context_window(model, tokenizer))
        self._description = Description(teachers, args.input_template, min(filter(None, limits), default=None))
        self._description.write_into(model.config, tokenizer.pad_token_id)
        self._encode = InputEncoder(tokenizer, args.input_template, self._description.max_length)
        self._user_metrics = compute_metrics

        super().__init__(
            model=model,
            args=args,
            data_collator=partial(_collate, pad_token_id=tokenizer.pad_token_id),
            train_dataset=self._tokenized(train_dataset),
            eval_dataset=self._tokenized(eval_dataset),
            processing_class=tokenizer,
            compute_metrics=self._head_metrics,
            **trainer_kwargs,
        )
        self.label_names = ["labels"]

        frozen = FrozenModel(self.model, self.accelerator, args.per_device_eval_batch_size, not args.disable_tqdm)
        sample = row_sample(scores, args.seed)
        if has_new_heads:
            questions = Series(list(map(question_of, train_dataset.select(sample)["question"]))).factorize()[0]
            frozen.fit_heads(self.train_dataset.select(sample), torch.from_numpy(questions))
        self._judging_rows = self._held_out_rows() or self.train_dataset.select(sample)
        self._start = frozen.start(self._judging_rows)
        self._judged_step: int | None = None

    @property
    def teachers(self) -> list[str]:
        return list(self._description.teachers)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], int]:
        """Counting rows makes an epoch's last, uneven micro-batches weigh as they would in one batch."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        return batches, sum(len(batch["labels"]) for batch in batches)

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        """Under DeepSpeed, transformers casts floats to the model's dtype, and bfloat16 has two digits for a cosine."""
        return {**super()._prepare_inputs(inputs), "labels": inputs["labels"].to(self.args.device)}

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Tensor],
        return_outputs: bool = False,
        num_items_in_batch: int | None = None,
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        errors = squared_error(logits, inputs["labels"])
        loss = errors.sum() / num_items_in_batch if model.training and num_items_in_batch else errors.mean()
        return (loss, {"logits": logits}) if return_outputs else loss

    def _maybe_log_save_evaluate(self, *args: object, **kwargs: object) -> None:
        # This comes before the last evaluation and checkpoint, so that both are of the weights that are kept.
        if self.control.should_training_stop and self._judged_step != self.state.global_step:
            self._judged_step = self.state.global_step
            self._keep_better_weights()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _keep_better_weights(self) -> None:
        output = self.predict(self._judging_rows)
        loss = squared_error(torch.as_tensor(output.predictions), torch.as_tensor(output.label_ids)).mean().item()
        if loss <= self._start.loss:
            return
        self._start.restore(self.model)
        if self.is_world_process_zero():
            logger.warning(
                "Training raised the loss on the %s rows from %.3g to %.3g, so the model is back at its start.",
                "training" if self.eval_dataset is None else "held-out",
                self._start.loss,
                loss,
            )

    def _held_out_rows(self) -> Dataset | None:
        if self.eval_dataset is None:
            return None
        parts = self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else [self.eval_dataset]
        rows = concatenate_datasets(list(parts))
        return rows.select(row_sample(torch.tensor(rows["labels"][:]), self.args.seed))

    def evaluate(
        self, eval_dataset: Dataset | Mapping[str, Dataset] | None = None, *args: object, **kwargs: object
    ) -> dict[str, float]:
        return super().evaluate(self._tokenized(eval_dataset), *args, **kwargs)

    def predict(self, test_dataset: Dataset, *args: object, **kwargs: object) -> PredictionOutput:
        return super().predict(self._tokenized(test_dataset), *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """With LoRA, this saves the merged model, and the adapter in `adapter/`. Checkpoints hold only the adapter."""
        folder = Path(output_dir or self.args.output_dir)
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        is_adapter = is_peft_model(model)
        # transformers builds an adapter's base with two labels, so only a merged model loads without arguments.
        # `push_to_hub` makes an internal call too, but names no folder.
        is_checkpoint = _internal_call and output_dir
        merges = is_adapter and not is_checkpoint
        saved_to = folder / "adapter" if merges else folder
        with nullcontext() if is_checkpoint else saving_whole(self):
            super().save_model(str(saved_to), _internal_call=True)
        if self.args.should_save:
            if is_adapter:
                self._description.save_beside_adapter(saved_to)
            if merges:
                self._save_merged(saved_to, folder)
            self._model_card().save(folder / "README.md")
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: Tags = None
    ) -> None:
        if self.is_world_process_zero():
            self._model_card(model_name, dataset_name, tags).save(Path(self.args.output_dir) / "README.md")

    def _model_card(self, name: str | None = None, dataset_name: str | None = None, tags: Tags = None) -> ModelCard:
        base = self.model.config.name_or_path
        data = ModelCardData(
            base_model=base if base and not Path(base).exists() else None,
            datasets=dataset_name,
            library_name="transformers",
            tags=[*self._tag_names, *([tags] if isinstance(tags, str) else tags or ())],
        )
        # The card must show an evaluation of these very weights, which may be the best checkpoint's and not the last
        # step's.
        loaded_best = self.args.load_best_model_at_end and not self.is_in_train and self.state.best_global_step
        step = loaded_best or self.state.global_step
        evaluations = {log["step"]: log for log in self.state.log_history if "eval_loss" in log}
        metrics = evaluations.get(step, {})
        return model_card(name or self.hub_model_id or self.args.output_dir, self._description, metrics, data)

    def _save_merged(self, adapter: Path, folder: Path) -> None:
        if not self.model.config.name_or_path:
            logger.warning("The base model has no name to load it by, so only the adapter is saved, in '%s'.", adapter)
            return
        for part in load_reward_model(str(adapter), self.args.trust_remote_code):
            part.save_pretrained(folder)

    def _tokenized(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            return {name: self._tokenized(rows) for name, rows in data.items()}
        if data is None or isinstance(data, str) or getattr(data, "column_names", None) == ["input_ids", "labels"]:
            return data
        labels = read_scores(data, self.teachers).tolist()
        ids = []
        for batch in data.with_format(None).iter(batch_size=1000):
            ids += self._encode(batch["question"], batch["reasoning"])
        return Dataset.from_dict({"input_ids": ids, "labels": labels})

    def _head_metrics(self, output: EvalPrediction) -> dict[str, float]:
        predictions = torch.as_tensor(output.predictions)
        scores = torch.as_tensor(output.label_ids)
        metrics = head_metrics(predictions, scores, self._train_means, self.teachers)
        return metrics | (self._user_metrics(output) if self._user_metrics else {})


def _collate(rows: list[dict[str, Any]], pad_token_id: int) -> dict[str, Tensor]:
    labels = torch.tensor([row["labels"] for row in rows], dtype=torch.float32)
    return padded_batch([row["input_ids"] for row in rows], pad_token_id) | {"labels": labels}
