"""Ridge regression of a head's scores on the backbone's features, with the penalty chosen by cross-validation."""

import torch
from torch import Tensor

# These are relative to the centred features' mean eigenvalue. The largest leaves hardly any weight.
_PENALTIES = torch.logspace(-8, 3, 23, dtype=torch.float64)
# Far below this, a head leans on directions in which the rows hardly vary. It then gives huge scores to unusual traces,
# which a policy learns to write, and the first gradient step wrecks the model.
_LEAST_SAFE_PENALTY = 1.0
# Two errors count as equal if they are within this ratio.
_NEAR = 1.1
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
        # With only one question, nothing is left to fit on.
        if is_held_out.all():
            break
        weights, biases = _fits(features[~is_held_out], scores[~is_held_out], has_bias)
        predictions = features[is_held_out] @ weights + biases
        errors += (predictions - scores[is_held_out, None]).square().sum(0)
    weights, biases = _fits(features, scores, has_bias)
    best = _choice(errors, (scores - scores.mean()).square().sum())
    return weights[:, best], biases[best]


def _choice(errors: Tensor, error_of_the_mean: Tensor) -> Tensor:
    """The number of the best safe penalty. A head with no bias may need a smaller one to give even the mean."""
    safe_errors = errors.masked_fill(_PENALTIES < _LEAST_SAFE_PENALTY, torch.inf)
    if safe_errors.min() <= _NEAR * error_of_the_mean:
        return safe_errors.argmin()
    return (errors <= _NEAR * errors.min()).nonzero().max()


def _fits(features: Tensor, scores: Tensor, has_bias: bool) -> tuple[Tensor, Tensor]:
    """The weights, shaped [features, penalties], and the biases, shaped [penalties]."""
    feature_means = features.mean(0) if has_bias else torch.zeros_like(features[0])
    score_mean = scores.mean() if has_bias else 0.0
    # One decomposition gives the fits for all the penalties.
    left, singular_values, right = torch.linalg.svd(features - feature_means, full_matrices=False)
    eigenvalues = singular_values.square()[:, None]
    spread = (features - features.mean(0)).square().sum() / len(singular_values)
    penalties = _PENALTIES * spread.clamp(min=1e-12)
    projections = (singular_values * (left.T @ (scores - score_mean)))[:, None]
    weights = right.T @ (projections / (eigenvalues + penalties))
    return weights, score_mean - feature_means @ weights
