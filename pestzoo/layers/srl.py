"""Semantic relation learning (GHA-Net, section 3.3), after GaRD (Zhao et al., CVPR 2021)."""

import torch
from timm.layers import register_notrace_function
from torch import Tensor, nn
from torch.nn import functional as F

from pestzoo.layers.checks import validate_channels
from pestzoo.layers.precision import upcast_to_float32

# torch.fx finds leaf functions by their name in the calling module.
torch.fx.wrap("upcast_to_float32")
torch.fx.wrap("validate_channels")


@torch.fx.wrap
@register_notrace_function
def _select_top_positions(positions: Tensor, scores: Tensor, top_k: int) -> Tensor:
    """Select the min(`top_k`, N) of `positions` (B, N, C) with the highest `scores` (B, N, 1)."""
    indices = scores.topk(min(top_k, scores.shape[1]), dim=1)[1]
    return positions.gather(1, indices.expand(-1, -1, positions.shape[2]))


class SRL(nn.Module):
    """Semantic relation learning: pooling by graph convolution over the relations between channels.

    SRL is also known as the "graph sampler".

    Args:
        channels: The channel count C of the input, which is also the number of graph nodes. The
            cost grows with its cube.
        top_k: The number of highest-scoring positions to keep. By default all are kept, weighted
            by their scores.
        reduction: The ratio of C to the number of groups, and to the width of the embedding τ in
            which nodes are compared.

    Raises:
        ValueError: An argument is not a positive integer.
    """

    def __init__(self, channels: int, *, top_k: int | None = None, reduction: int = 8) -> None:
        super().__init__()
        sizes = (channels, reduction, 1 if top_k is None else top_k)
        if not all(isinstance(n, int) and n >= 1 for n in sizes):
            raise ValueError(
                "SRL's channels, top_k and reduction must be positive integers, "
                f"got channels={channels}, top_k={top_k} and reduction={reduction}"
            )
        reduced_width = max(1, channels // reduction)
        self.channels, self.top_k = channels, top_k or 0
        # A map whose largest magnitude is below this threshold is treated as all zeros.
        self.min_peak = torch.finfo(torch.float16).tiny
        self.sampler = nn.Linear(channels, 1)
        self.phi = nn.Linear(channels, channels, bias=False)
        self.tau = nn.Linear(channels, reduced_width, bias=False)
        self.update = nn.Linear(channels, channels, bias=False)
        self.norm = nn.LayerNorm(channels)
        # Use at least 2 groups: a softmax over one group would be constant.
        self.grouping = nn.Linear(channels, max(2, reduced_width), bias=False)

    def sample(self, x: Tensor) -> Tensor:
        """Weight each position by its predicted probability of being discriminative.

        Args:
            x: A feature map (B, C, H, W).

        Returns:
            The weighted positions (B, N, C), where N is HW, or `top_k` if that is smaller.
        """
        positions = validate_channels(x, self.channels, "SRL").flatten(2).mT
        scores = self.sampler(positions)
        weighted = positions * scores.sigmoid()
        if self.top_k > 0:
            return _select_top_positions(weighted, scores, self.top_k)
        return weighted

    def feature_bank(self, positions: Tensor) -> Tensor:
        """Compute the feature bank K from the second moments of the positions.

        Args:
            positions: The output of `sample`, (B, N, C).

        Returns:
            K (B, C, C), with one L2-normalized row per node.
        """
        # Squares overflow or underflow in float16. Divide by the peak first, and multiply it back
        # after upcasting.
        peak = positions.detach().abs().amax(dim=(1, 2), keepdim=True)
        scaled = positions / peak.clamp(min=self.min_peak)
        scaled_moments = torch.einsum("bpn,bpc->bnc", self.phi(scaled) / positions.shape[1], scaled)
        # K is invariant to the map's scale, so its gradient diverges as the peak approaches 0.
        # Maps below the threshold are therefore set to zero.
        scale = upcast_to_float32(peak * (peak >= self.min_peak))
        moments = upcast_to_float32(scaled_moments) * scale**2
        signed_sqrt = moments * (moments.abs() + 1e-6).rsqrt()
        return F.normalize(signed_sqrt, dim=2).to(scaled_moments.dtype)

    def reason(self, bank: Tensor) -> Tensor:
        """Apply the graph convolution H = LayerNorm(K + ReLU(ÂKW)).

        The normalized adjacency matrix Â = D^(−½)(ττᵀ + I)D^(−½) is never materialized.

        Args:
            bank: The feature bank K (B, C, C).

        Returns:
            The updated nodes H (B, C, C).
        """
        tau = self.tau(bank).relu()
        degree = tau @ tau.sum(dim=1).unsqueeze(2) + 1  # D's diagonal: the row sums of ττᵀ + I
        d_inv_sqrt = degree.rsqrt()
        # ÂK = D⁻¹K + S(SᵀK), where S = D^(−½)τ is `reduction` times smaller than K.
        s = d_inv_sqrt * tau
        propagated = torch.baddbmm(d_inv_sqrt.square() * bank, s, s.mT @ bank)
        return self.norm(bank + self.update(propagated).relu())

    def group(self, nodes: Tensor) -> Tensor:
        """Average the nodes of each group under the soft assignment G.

        Args:
            nodes: The output of `reason`, H (B, C, C).

        Returns:
            The group means Z (B, groups, C).
        """
        # Divide G by its column sums in log space, so that an empty group does not give 0/0.
        weights = self.grouping(nodes).log_softmax(dim=2).softmax(dim=1)
        return torch.einsum("bng,bnc->bgc", weights, nodes)

    def forward(self, x: Tensor) -> Tensor:
        """Pool the feature map `x` (B, C, H, W) to an embedding (B, C)."""
        nodes = self.reason(self.feature_bank(self.sample(x)))
        # Take the maximum over the groups: a mean would cancel G, whose rows sum to 1.
        return nodes.mean(dim=1) + self.group(nodes).amax(dim=1)
