"""Ridge regression of a head's scores on the backbone's features, with the penalty chosen by cross-validation."""

import torch
from torch import Tensor

# Relative to the mean eigenvalue of the features. The largest leaves hardly any weight.
_PENALTIES = torch.logspace(-8, 3, 23, dtype=torch.float64)
_FOLDS = 5


def ridge_fit(features: Tensor, scores: Tensor, questions: Tensor, has_bias: bool) -> tuple[Tensor, Tensor]:
    """The weights, shaped [features], and the bias, which is 0 for a head that has none.

    Args:
        features: [rows, features].
        scores: [rows].
        questions: [rows]: integers that are equal for the rows of one question.
        has_bias: Whether the head has a bias. A language model's has none, so its weights must give the mean too.
    """
    features = features.double()
    scores = scores.double()
    # A question's traces are alike, so they are held out together.
    folds = questions.unique(return_inverse=True)[1] % _FOLDS
    errors = torch.zeros_like(_PENALTIES)
    for fold in folds.unique():
        is_held_out = folds == fold
        if is_held_out.all():  # there is only one question
            break
        weights, biases = _fits(features[~is_held_out], scores[~is_held_out], has_bias)
        predictions = features[is_held_out] @ weights + biases
        errors += (predictions - scores[is_held_out, None]).square().sum(0)
    weights, biases = _fits(features, scores, has_bias)
    best = errors.argmin()
    return weights[:, best], biases[best]


def _fits(features: Tensor, scores: Tensor, has_bias: bool) -> tuple[Tensor, Tensor]:
    """The weights, shaped [features, penalties], and the biases, shaped [penalties]."""
    feature_means = features.mean(0) if has_bias else torch.zeros_like(features[0])
    score_mean = scores.mean() if has_bias else 0.0
    left, singular_values, right = torch.linalg.svd(features - feature_means, full_matrices=False)
    eigenvalues = singular_values.square()[:, None]
    penalties = _PENALTIES * eigenvalues.mean().clamp(min=1e-12)
    projections = (singular_values * (left.T @ (scores - score_mean)))[:, None]
    weights = right.T @ (projections / (eigenvalues + penalties))
    return weights, score_mean - feature_means @ weights
