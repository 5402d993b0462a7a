"""The README of a trained reward model."""

from collections.abc import Mapping, Sequence

from huggingface_hub import ModelCard, ModelCardData

from .checkpoint import Description

_MEASURES = {"mse": "MSE", "mse_of_mean": "MSE of the training mean", "pearson": "Pearson r"}


def results_table(teachers: Sequence[str], metrics: Mapping[str, float]) -> str:
    """A Markdown table of what `evaluate` returns. A sentence below it names each head that learned nothing."""
    lines = [["Head", *_MEASURES.values(), "Error beside the mean's"], ["---"] * (2 + len(_MEASURES))]
    verdicts = []
    for teacher in teachers:
        values = {measure: metrics.get(f"eval_{measure}/{teacher}") for measure in _MEASURES}
        error = values["mse"]
        error_of_mean = values["mse_of_mean"]
        ratio = f"{error / error_of_mean:.2f} times" if error is not None and error_of_mean else "undefined"
        figures = ["undefined" if value is None else f"{value:.4f}" for value in values.values()]
        lines.append([teacher, *figures, ratio])
        if error is not None and error_of_mean is not None and not error < error_of_mean:
            verdicts.append(
                f"On these rows, the head {teacher!r} is no better than always predicting the mean. As a reward it may "
                "add only noise. Collect more questions, or try a larger backbone."
            )
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return "\n\n".join([table, *verdicts])


def model_card(name: str, description: Description, metrics: Mapping[str, float], data: ModelCardData) -> ModelCard:
    results = f"\n## Evaluation\n\n{results_table(description.teachers, metrics)}\n" if metrics else ""
    return ModelCard(
        f"""---
{data.to_yaml()}
---

# {name}

A process reward model for EARS (Li, Xu, Hu, Du and Liu, Findings of ACL 2026), trained with trl-shaping. From a
question and a reasoning trace, each head predicts the cosine between that trace's embedding and one teacher's. It
measures likeness to the teachers and not correctness, so it is paid only for correct answers.

The heads, in order: {", ".join(description.teachers)}.

```python
from trl_shaping.rewards import GatedProcessReward

reward = GatedProcessReward("{name}")
```

With `AutoModelForSequenceClassification`, the logits are the predictions. Pad on the right, and give it this input:

```
{description.input_template}
```
{results}"""
    )
