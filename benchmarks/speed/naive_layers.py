"""Naive implementations of the layers, which materialize every matrix in the papers' equations.

They compute the same functions as the optimized layers, and serve as a baseline for their cost.
"""

import torch
from torch import Tensor, nn

from pestzoo.layers import SRL
from pestzoo.layers.convolution import WideConv2d
from pestzoo.layers.rga import RelationGate


class NaiveRelationGate(RelationGate):
    """A `RelationGate` that materializes the relation matrix (B, N, N)."""

    def forward(self, nodes: Tensor) -> Tensor:
        """Compute the gates (B, N, 1) of `nodes` (B, N, C)."""
        theta, phi, g = self.embed(nodes).chunk(3, dim=2)
        relation = theta @ phi.mT
        rho = self.relate_norm(self.relate(torch.cat([relation, relation.mT], dim=2)))
        features = torch.cat([g.mean(dim=2, keepdim=True), rho], dim=2)
        return self.gain * self.score_norm(self.score(self.hidden(features))).sigmoid()


class NaiveSRL(SRL):
    """An `SRL` that materializes the adjacency matrix (B, N, N)."""

    def reason(self, bank: Tensor) -> Tensor:
        """Apply the graph convolution to the node features `bank` (B, N, C)."""
        tau = self.tau(bank).relu()
        adjacency = tau @ tau.mT + torch.eye(tau.shape[1], device=tau.device)
        scale = adjacency.sum(dim=2, keepdim=True).rsqrt()
        return self.norm(bank + self.update(scale * adjacency * scale.mT @ bank).relu())


NAIVE_CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    RelationGate: NaiveRelationGate,
    SRL: NaiveSRL,
    WideConv2d: nn.Conv2d,
}


def convert_to_naive_layers(model: nn.Module) -> nn.Module:
    """Switch the layers of `model` to their naive implementations in place, and return `model`."""
    for module in model.modules():
        module.__class__ = NAIVE_CLASSES.get(type(module), type(module))
    return model
