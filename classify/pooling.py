"""Classifiers of a case's whole bag of fixed features. They take N x patches x width, and return class logits."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from classify.linear import fit_discriminant, fit_logistic

HIDDEN, ATTENTION = 128, 64


class MeanPooling(nn.Module):
    """Logistic regression on the bag's mean. The first class's logit is 0."""

    def __init__(self, width: int, classes: int = 2) -> None:
        super().__init__()
        self.linear = nn.Linear(width, classes - 1, dtype=torch.float64)

    @torch.no_grad()
    def fit(self, bags: Sequence[Tensor], classes: NDArray[np.intp]) -> None:
        """Each class against the rest. With two, the second's logit is that of the usual regression."""
        features, count = torch.cat([self.pool(bag[None]) for bag in bags]).numpy(), self.linear.out_features + 1
        weights, intercepts = fit_logistic(features, classes == np.arange(count)[:, None])
        for parameter, values in ((self.linear.weight, weights), (self.linear.bias, intercepts)):
            parameter.copy_(torch.from_numpy((values[1:] - values[0]) * (count - 1) / count))

    def pool(self, bags: Tensor) -> Tensor:
        return bags.double().mean(1)

    def forward(self, bags: Tensor) -> Tensor:
        return nn.functional.pad(self.linear(self.pool(bags)), (1, 0))


class CountPooling(MeanPooling):
    """Logistic regression on the logarithm of the bag's size alone."""

    def __init__(self, width: int, classes: int = 2) -> None:
        super().__init__(1, classes)

    def pool(self, bags: Tensor) -> Tensor:
        return bags.new_full((len(bags), 1), bags.shape[1], dtype=torch.float64).log()


class SharePooling(MeanPooling):
    """Logistic regression on shares. Each patch of the bag counts its parts of each kind."""

    def pool(self, bags: Tensor) -> Tensor:
        counts = bags.double().sum(1) + 1e-9  # a bag with no parts gets even shares
        return counts / counts.sum(1, keepdim=True)


class PatchPooling(nn.Module):
    """A linear discriminant of each patch. The case gets the mean of their probabilities, as in the paper."""

    def __init__(self, width: int, classes: int = 2) -> None:
        super().__init__()
        self.linear = nn.Linear(width, classes, dtype=torch.float64)

    @torch.no_grad()
    def fit(self, bags: Sequence[Tensor], classes: NDArray[np.intp]) -> None:
        weights, biases = fit_discriminant(bags, torch.from_numpy(classes))
        self.linear.load_state_dict({"weight": weights, "bias": biases})

    def forward(self, bags: Tensor) -> Tensor:
        return self.linear(bags.double()).log_softmax(2).logsumexp(1)


class AttentionPooling(nn.Module):
    """Gated attention (Ilse et al. 2018). Set `mean` and `deviation` from the training patches."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int, classes: int = 2) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))
        self.embed = nn.Sequential(nn.Dropout(0.25), nn.Linear(width, HIDDEN), nn.ReLU())
        self.gates, self.attend = nn.Linear(HIDDEN, 2 * ATTENTION), nn.Linear(ATTENTION, 1)
        self.head = nn.Linear(HIDDEN, classes)

    def forward(self, bags: Tensor) -> Tensor:
        attention, embedded = self.attention_and_embeddings(bags)
        return self.head((attention * embedded).sum(1))

    def attention_and_embeddings(self, bags: Tensor) -> tuple[Tensor, Tensor]:
        """Each patch's share of its bag's attention, N x patches x 1, and what is averaged by those shares."""
        embedded = self.embed((bags - self.mean) / self.deviation)
        value, gate = self.gates(embedded).chunk(2, -1)
        return self.attend(value.tanh() * gate.sigmoid()).softmax(1), embedded
