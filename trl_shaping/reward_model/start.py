"""The weights that training starts from: new heads are fitted to the frozen backbone, and a copy is kept."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from datasets import Dataset
from torch import Tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from .._utils.ranks import from_first_rank, rank, world_size
from .._utils.sharding import gathered_from_zero3, reshard
from .inputs import padded_batch
from .ridge import ridge_fit
from .scores import squared_error

# A fit or a comparison takes at most this many rows, so that it is quick beside the training.
MOST_ROWS = 2048


@dataclass(frozen=True)
class Start:
    """The model before training. Only the first rank holds `weights`, which are the trainable ones, on the CPU."""

    weights: dict[str, Tensor]
    loss: float

    def restore(self, model: PreTrainedModel) -> None:
        """Every rank must call this. The model may be sharded by now."""
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=world_size() > 1, strict=False)
        # FSDP2 would lose what is written to its whole copies of the weights.
        reshard(model)
        with gathered_from_zero3(model.parameters()):
            set_model_state_dict(model, dict(self.weights), options=options)


class FrozenModel:
    """Runs the model before the trainer has wrapped it. Only the first rank does, since FSDP loads weights only there.

    Rows have `input_ids` and `labels`. Every rank must call each method.
    """

    def __init__(self, model: PreTrainedModel, accelerator: Accelerator, batch_size: int, shows_progress: bool) -> None:
        self._model = model
        self._accelerator = accelerator
        self._batch_size = batch_size
        self._shows_progress = shows_progress

    def fit_heads(self, rows: Dataset, questions: Tensor) -> None:
        """Cosines vary by about 0.02 around 0.9, so gradient steps from new heads spend a small data set on the 0.9."""
        head = [module for module in self._model.modules() if isinstance(module, torch.nn.Linear)][-1]
        with self._ready():
            fitted = self._fitted(head, rows, questions) if rank() == 0 else {}
            head.load_state_dict(from_first_rank(fitted))

    def start(self, rows: Dataset) -> Start:
        """The weights as they are now, and their loss on these rows."""
        weights = {}
        loss = 0.0
        with self._ready():
            if rank() == 0:
                predictions = self._outputs(rows, "Scoring the start")
                loss = squared_error(predictions, torch.tensor(rows["labels"][:])).mean().item()
                for name, weight in self._model.named_parameters():
                    if weight.requires_grad:
                        weights[name] = weight.to("cpu", copy=True)
        return Start(weights, from_first_rank(loss))

    def _fitted(self, head: torch.nn.Linear, rows: Dataset, questions: Tensor) -> dict[str, Tensor]:
        # With the head's input in place of its output, the model pools the features as it would the scores.
        with head.register_forward_hook(lambda module, inputs, output: inputs[0]):
            features = self._outputs(rows, "Fitting the heads")
        weights = []
        biases = []
        for scores in torch.tensor(rows["labels"][:]).T:
            known = ~scores.isnan()
            weight, bias = ridge_fit(features[known], scores[known], questions[known], head.bias is not None)
            weights.append(weight)
            biases.append(bias)
        fitted = {"weight": torch.stack(weights), "bias": torch.stack(biases)}
        return {name: fitted[name] for name in head.state_dict()}

    def _outputs(self, rows: Dataset, doing: str) -> Tensor:
        ids = rows["input_ids"][:]
        pad_token_id = self._model.config.get_text_config().pad_token_id
        starts = range(0, len(ids), self._batch_size)
        outputs = []
        for start in tqdm(starts, doing, unit="batch", delay=1, leave=False, disable=not self._shows_progress):
            batch = padded_batch(ids[start : start + self._batch_size], pad_token_id)
            with self._accelerator.autocast():
                logits = self._model(**{name: part.to(self._model.device) for name, part in batch.items()}).logits
            outputs.append(logits.float().cpu())
        return torch.cat(outputs)

    @contextmanager
    def _ready(self) -> Iterator[None]:
        """Meanwhile the first rank has the whole model on its device, in eval mode."""
        model = self._model
        device = self._accelerator.device
        with ExitStack() as undo, torch.no_grad():
            undo.enter_context(gathered_from_zero3(model.parameters()))
            undo.callback(model.train, model.training)
            model.eval()
            if rank() == 0 and model.device.type != device.type:
                undo.callback(model.to, model.device)
                model.to(device)
            yield


def row_sample(scores: Tensor, seed: int) -> list[int]:
    """The numbers of at most `MOST_ROWS` rows, of which each head that has scores gets its share."""
    order = torch.randperm(len(scores), generator=torch.Generator().manual_seed(seed))
    is_known = ~scores[order].isnan()
    # Each row is ranked among those that have a score for the same head, and the earliest ranks are taken.
    places = is_known.cumsum(0).masked_fill(~is_known, len(scores) + 1).amin(1)
    return sorted(order[places.argsort(stable=True)[:MOST_ROWS]].tolist())
