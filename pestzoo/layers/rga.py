"""Relation-aware global attention (Zhang et al., CVPR 2020).

Equation numbers are those of the AM-MSFF paper.
"""

import torch
from torch import Tensor, nn

from pestzoo.layers.batch_norm import BatchNorm1d
from pestzoo.layers.checks import validate_channels
from pestzoo.layers.convolution import NodeLinear, apply_linear
from pestzoo.layers.resample import resample

# torch.fx finds leaf functions by their name in the calling module.
torch.fx.wrap("apply_linear")
torch.fx.wrap("resample")
torch.fx.wrap("validate_channels")


class NodeNorm(nn.Module):
    """Batch normalization over all nodes of all images, optionally followed by ReLU.

    Args:
        feature_count: The number of features per node.
        relu: Apply ReLU after the normalization.
    """

    def __init__(self, feature_count: int, relu: bool = True) -> None:
        super().__init__()
        self.bn = BatchNorm1d(feature_count)
        self.act = nn.ReLU(inplace=True) if relu else nn.Identity()

    def forward(self, nodes: Tensor) -> Tensor:
        """Normalize `nodes` (B, n, feature_count), and preserve their shape."""
        return self.act(self.bn(nodes.flatten(0, 1))).view_as(nodes)


class NodeEmbedding(nn.Module):
    """A linear layer without bias, batch normalization and ReLU, applied to each node."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.linear = NodeLinear(in_features, out_features)
        self.norm = NodeNorm(out_features)

    def forward(self, nodes: Tensor) -> Tensor:
        """Map `nodes` (B, n, in_features) to embeddings (B, n, out_features)."""
        return self.norm(self.linear(nodes))


class RelationGate(nn.Module):
    """An attention gate for each node, computed from its pairwise relations to all nodes.

    Args:
        node_count: The number of nodes n.
        feature_count: The number of features per node.
        reduction: The ratio by which each embedding reduces its feature count.
        neutral: Use gates in (0, 2) that are initialized to 1, instead of gates in (0, 1).

    Raises:
        ValueError: `reduction` is less than 1.
    """

    def __init__(self, node_count: int, feature_count: int, reduction: int, neutral: bool) -> None:
        super().__init__()
        if reduction < 1:
            raise ValueError(f"reduction must be at least 1, got {reduction}")
        # d and m are the widths of the node embeddings and of the relation embedding ρ.
        n, d, m = node_count, max(1, feature_count // reduction), max(1, node_count // reduction)
        # Use at least 4 hidden units: batch normalization would cancel the weight of a single one.
        hidden_width = max(4, (1 + m) // reduction)
        # Choose the order of the products in `_project_relations` that needs fewer multiplications.
        self.factored = 4 * n * d * m <= n * n * d + 2 * n * n * m
        self.widths = [2 * d, d]
        self.gain = 2.0 if neutral else 1.0

        # The projections Θ, Φ and G share one weight matrix, so that the nodes are read only once.
        self.embed = NodeEmbedding(feature_count, 3 * d)
        self.relate = NodeLinear(2 * n, m)
        self.relate_norm = NodeNorm(m)
        self.hidden = NodeEmbedding(1 + m, hidden_width)
        self.score = nn.Linear(hidden_width, 1, bias=False)
        self.score_norm = NodeNorm(1, relu=False)
        if neutral:
            nn.init.zeros_(self.score_norm.bn.weight)

    def _project_relations(self, theta_phi: Tensor) -> Tensor:
        """Apply `relate` to [R(i,:), R(:,i)] of every node i, where R = ΘΦᵀ (equation 1)."""
        theta, phi = theta_phi.chunk(2, dim=2)
        if self.factored:
            # [Θ Φ][W₁Φ W₂Θ]ᵀ is the same product in another order, without the n×n matrix.
            w_rows, w_columns = self.relate.weight.chunk(2, dim=1)
            rows = apply_linear(phi.mT.contiguous(), w_rows)
            columns = apply_linear(theta.mT.contiguous(), w_columns)
            return torch.bmm(theta_phi, torch.cat([rows, columns], dim=1))
        relation = torch.bmm(theta, phi.mT)
        return self.relate(torch.cat([relation, relation.mT], dim=2))

    def _apply_hidden(self, g: Tensor, rho: Tensor) -> Tensor:
        """Apply `hidden` to the concatenation [g, ρ], as two products to avoid copying ρ."""
        weight = self.hidden.linear.weight
        return self.hidden.norm(apply_linear(rho, weight[:, 1:]) + g * weight[:, 0])

    def forward(self, nodes: Tensor) -> Tensor:
        """Compute the gates (B, n, 1) of `nodes` (B, n, feature_count)."""
        theta_phi, features = self.embed(nodes).split(self.widths, dim=2)
        # Equation 2: [g, ρ] concatenates a node's mean embedding and its embedded relations.
        g = features.mean(dim=2, keepdim=True)
        rho = self.relate_norm(self._project_relations(theta_phi))
        score = self.score_norm(self.score(self._apply_hidden(g, rho)))
        return self.gain * score.sigmoid()  # equation 3


def _validate_grid(channels: int, grid: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(grid, tuple | list) or len(grid) != 2 or min(channels, *grid) < 1:
        raise ValueError(
            "RGA requires positive channels and a positive (height, width) grid, "
            f"got channels={channels} and grid={grid}"
        )
    return grid[0], grid[1]


class RGAS(nn.Module):
    """Relation-aware spatial attention, which computes one gate per position.

    Args:
        channels: The channel count C of the input.
        grid: The (height, width) at which the gates are computed. See `RGA`.
        reduction: The ratio by which each embedding reduces its feature count.
        neutral: Initialize as the identity, with gates in (0, 2). False gives the paper's (0, 1).
    """

    def __init__(
        self, channels: int, grid: tuple[int, int], *, reduction: int = 8, neutral: bool = True
    ) -> None:
        super().__init__()
        self.height, self.width = _validate_grid(channels, grid)
        self.channels = channels
        self.gate = RelationGate(self.height * self.width, channels, reduction, neutral)

    def forward(self, x: Tensor) -> Tensor:
        """Multiply each position of `x` (B, C, H, W) by its gate, and preserve the shape."""
        x = validate_channels(x, self.channels, "RGA")
        positions = resample(x, self.height, self.width).flatten(2).mT
        gate = self.gate(positions).reshape(-1, 1, self.height, self.width)
        return x * resample(gate, x.shape[2], x.shape[3])  # equation 4


class RGAC(nn.Module):
    """Relation-aware channel attention, which computes one gate per channel.

    Args:
        channels: The channel count C of the input.
        grid: The (height, width) at which the gates are computed. See `RGA`.
        reduction: The ratio by which each embedding reduces its feature count.
        neutral: Initialize as the identity, with gates in (0, 2). False gives the paper's (0, 1).
    """

    def __init__(
        self, channels: int, grid: tuple[int, int], *, reduction: int = 8, neutral: bool = True
    ) -> None:
        super().__init__()
        self.height, self.width = _validate_grid(channels, grid)
        self.channels = channels
        self.gate = RelationGate(channels, self.height * self.width, reduction, neutral)

    def forward(self, x: Tensor) -> Tensor:
        """Multiply each channel of `x` (B, C, H, W) by its gate, and preserve the shape."""
        x = validate_channels(x, self.channels, "RGA")
        channels = resample(x, self.height, self.width).flatten(2)
        return x * self.gate(channels).unsqueeze(3)  # equation 6


class RGA(nn.Module):
    """Relation-aware global attention: spatial attention followed by channel attention.

    Args:
        channels: The channel count C of the input.
        grid: The (height, width) at which the gates are computed. A map of another size is
            resampled to it. The parameter count grows with the square of the grid's area.
        reduction: The ratio by which each embedding reduces its feature count.
        neutral: Initialize as the identity, with gates in (0, 2). False gives the paper's (0, 1).

    Raises:
        ValueError: `grid` is not a pair, or a size or `reduction` is less than 1.
    """

    def __init__(
        self, channels: int, grid: tuple[int, int], *, reduction: int = 8, neutral: bool = True
    ) -> None:
        super().__init__()
        self.spatial = RGAS(channels, grid, reduction=reduction, neutral=neutral)
        self.channel = RGAC(channels, grid, reduction=reduction, neutral=neutral)

    def forward(self, x: Tensor) -> Tensor:
        """Apply both gates to `x` (B, C, H, W), and preserve the shape."""
        return self.channel(self.spatial(x))


def create_rga(kind: bool | str, channels: int, grid: tuple[int, int], neutral: bool) -> nn.Module:
    """Create the attention module that a model's `rga` argument selects.

    Args:
        kind: True for `RGA`, "spatial" for `RGAS`, "channel" for `RGAC`, or False for none.
        channels: The channel count C of the input.
        grid: The (height, width) at which the gates are computed.
        neutral: Initialize the module as the identity.

    Returns:
        A module that preserves the shape (B, C, H, W).

    Raises:
        ValueError: `kind` has another value.
    """
    classes_by_kind = {True: RGA, "spatial": RGAS, "channel": RGAC, False: nn.Identity}
    if not isinstance(kind, int | str) or kind not in classes_by_kind:
        raise ValueError(f"rga must be True or False, 'spatial' or 'channel', got {kind!r}")
    return classes_by_kind[kind](channels, grid, neutral=neutral)
