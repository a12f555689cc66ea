"""How well scores rank edges above other pairs."""

from torch import Tensor


def link_scores(scores: Tensor, labels: Tensor) -> dict[str, float]:
    """The area under the ROC curve, `"auc"`, and the average precision, `"ap"`, which depends on the share of edges."""
    from torchmetrics.functional.classification import binary_auroc, binary_average_precision

    if scores.dim() != 1 or scores.shape != labels.shape:
        raise ValueError(f"Expected one score for each label, got {list(scores.shape)} and {list(labels.shape)}.")
    if scores.isnan().any():
        raise ValueError("Expected scores that are numbers, got NaN.")
    if labels.all() or not labels.any():
        raise ValueError(f"Expected both edges and other pairs, got {int(labels.sum())} edges in {len(labels)} pairs.")
    # Ranks, because torchmetrics would put logits through a sigmoid, which makes ties of the large ones.
    ranks = scores.detach().double().unique(return_inverse=True)[1].double() / len(scores)
    labels = labels.to(ranks.device).long()
    return {"auc": float(binary_auroc(ranks, labels)), "ap": float(binary_average_precision(ranks, labels))}
