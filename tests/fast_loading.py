"""Patches that remove the two main costs of loading a pretrained model, for all tests."""

from contextlib import contextmanager
from unittest import mock

import torch

# A prime, so that the rows of a weight matrix differ.
RANDOM_BLOCK_SIZE = 65_537


@contextmanager
def use_fast_initialization():
    """Make `Tensor.uniform_` fill a large tensor by repeating one block of random values.

    Random initialization is half the cost of a load, and the loaded weights overwrite it. A tensor
    that a load misses still has random values, so a test still detects it.
    """
    fill_uniform = torch.Tensor.uniform_

    def fill_with_repeated_block(tensor, *args, **kwargs):
        if tensor.numel() <= RANDOM_BLOCK_SIZE or tensor.is_meta or not tensor.is_contiguous():
            return fill_uniform(tensor, *args, **kwargs)
        first_block, *other_blocks = tensor.detach().view(-1).split(RANDOM_BLOCK_SIZE)
        fill_uniform(first_block, *args, **kwargs)
        for block in other_blocks:
            block.copy_(first_block[: len(block)])
        return tensor

    with mock.patch.object(torch.Tensor, "uniform_", fill_with_repeated_block):
        yield


def cache_backbone_verification():
    """Return a context manager in which a backbone file is hashed again only if it has changed."""
    from pestzoo.models import hub_backbone  # A forked child must be the first to import pestzoo.

    has_expected_digests, results = hub_backbone._has_expected_digests, {}

    def check_once(path):
        status = path.stat()
        key = (path.resolve(), status.st_size, status.st_ctime_ns)
        key += (hub_backbone.FEATURES_DIGEST, hub_backbone.CLASSIFIER_DIGEST)
        if key not in results:
            results[key] = has_expected_digests(path)
        return results[key]

    return mock.patch.object(hub_backbone, "_has_expected_digests", check_once)
