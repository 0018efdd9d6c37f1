"""Multiple-instance classifiers, which map each case's bag of frozen features, N x patches x width, to logits."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from classify.discriminant import CaseMoments, OtherCohort, fit_discriminant
from classify.intervals import FloatArray
from classify.linear import fit_logistic

EMBEDDING_DIM = 128
ATTENTION_DIM = 64
RELATIVE_SHARE_ERROR = 0.2  # a map measures a share to about a fifth of itself, or of the rest if that is smaller


class MeanPooling(nn.Module):
    """Logistic regression on the bag's mean. The first class's logit is 0."""

    def __init__(self, width: int, classes: int = 2) -> None:
        super().__init__()
        self.linear = nn.Linear(width, classes - 1, dtype=torch.float64)

    @torch.no_grad()
    def fit(self, bags: Sequence[Tensor], classes: NDArray[np.intp]) -> None:
        """Fit each class against the rest, from each case's bag and class index.

        With two classes, the second's logit is that of the usual regression.
        """
        features = torch.cat([self.pool(bag[None]) for bag in bags]).numpy()
        class_count = self.linear.out_features + 1
        one_vs_rest = classes == np.arange(class_count)[:, None]
        weights, intercepts = fit_logistic(features, one_vs_rest, self.min_std(features))
        for parameter, values in ((self.linear.weight, weights), (self.linear.bias, intercepts)):
            against_first = (values[1:] - values[0]) * (class_count - 1) / class_count
            parameter.copy_(torch.from_numpy(against_first))

    def min_std(self, features: FloatArray) -> FloatArray:
        """Return the floor of each pooled feature's std, given the training cases' rows."""
        return np.zeros(features.shape[1])

    def pool(self, bags: Tensor) -> Tensor:
        """Reduce each bag to the one row that the regression sees."""
        return bags.double().mean(1)

    def forward(self, bags: Tensor) -> Tensor:
        """Return the logits, N x classes."""
        logits = self.linear(self.pool(bags))
        return nn.functional.pad(logits, (1, 0))


class CountPooling(MeanPooling):
    """Logistic regression on the logarithm of the bag's size alone."""

    def __init__(self, width: int, classes: int = 2) -> None:
        super().__init__(1, classes)

    def pool(self, bags: Tensor) -> Tensor:
        return bags.new_full((len(bags), 1), bags.shape[1], dtype=torch.float64).log()


class SharePooling(MeanPooling):
    """Logistic regression on the bag's composition, where a patch's features count its parts of each kind."""

    def pool(self, bags: Tensor) -> Tensor:
        counts = bags.double().sum(1) + 1e-9  # a bag with no parts gets even shares
        return counts / counts.sum(1, keepdim=True)

    def min_std(self, features: FloatArray) -> FloatArray:
        """Return each share's error of measurement, which would otherwise weigh as much as a real difference."""
        mean = features.mean(0)
        return RELATIVE_SHARE_ERROR * np.minimum(mean, 1 - mean)


class PatchDiscriminant(nn.Module):
    """A linear discriminant of patches, where a case gets the mean of its patches' probabilities, as in the paper.

    Attributes:
        other_cohorts: Other labs' cohorts, from which `fit` also learns.
        other_cases: After `fit`, the cases of each class that each of those weighed as, or None if it was left out.
    """

    def __init__(self, width: int, classes: int = 2) -> None:
        super().__init__()
        self.linear = nn.Linear(width, classes, dtype=torch.float64)
        self.other_cohorts: Sequence[OtherCohort] = ()
        self.other_cases: list[list[float] | None] = []

    @torch.no_grad()
    def fit(
        self,
        bags: Sequence[Tensor],
        classes: NDArray[np.intp],
        tissue: Sequence[Tensor] | None = None,
        moments: CaseMoments | None = None,
    ) -> None:
        """Fit the discriminant to each case's bag and class index. `fit_discriminant` describes the rest."""
        fitted = fit_discriminant(bags, torch.from_numpy(classes), self.other_cohorts, tissue, moments)
        self.linear.load_state_dict({"weight": fitted.weights, "bias": fitted.biases})
        self.other_cases = [other.cases.tolist() if other else None for other in fitted.others]

    def forward(self, bags: Tensor) -> Tensor:
        """Return logits, N x classes, whose softmax is the mean of the patches' probabilities."""
        return self.linear(bags.double()).log_softmax(2).logsumexp(1)


class AttentionPooling(nn.Module):
    """Gated-attention multiple-instance learning (Ilse et al. 2018).

    Before training, set the buffers `mean` and `deviation` to the mean and std of the training patches' features.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int, classes: int = 2) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))
        self.embed = nn.Sequential(nn.Dropout(0.25), nn.Linear(width, EMBEDDING_DIM), nn.ReLU())
        self.gates = nn.Linear(EMBEDDING_DIM, 2 * ATTENTION_DIM)
        self.attend = nn.Linear(ATTENTION_DIM, 1)
        self.head = nn.Linear(EMBEDDING_DIM, classes)

    def forward(self, bags: Tensor) -> Tensor:
        """Return the logits, N x classes."""
        attention, embeddings = self.attention_and_embeddings(bags)
        return self.head((attention * embeddings).sum(1))

    def attention_and_embeddings(self, bags: Tensor) -> tuple[Tensor, Tensor]:
        """Return the attention weights, N x patches x 1, and the patch embeddings that they average."""
        embeddings = self.embed((bags - self.mean) / self.deviation)
        value, gate = self.gates(embeddings).chunk(2, -1)
        return self.attend(value.tanh() * gate.sigmoid()).softmax(1), embeddings
