import pytest
import timm
import torch

from pestzoo.models.adapters import create_member_adapter
from pestzoo.models.features import concatenate_features, extract_features


@pytest.mark.parametrize("backbone", ["test_convnext", "test_resnet", "test_vit"])
@torch.no_grad()
def test_extract_features_matches_timm_features_and_maps(backbone):
    model = timm.create_model("gha_net", backbone=backbone, num_classes=3).eval()
    images, targets = torch.randn(5, 3, 160, 160), torch.arange(5) % 3
    adapter = create_member_adapter(model, images.shape[1:])
    batches = zip(images.split(2), targets.split(2), strict=True)
    features = extract_features(adapter, batches, 5, sample_indices={1, 4}, map_indices={0, 1, 4})

    last, (finest_map, *maps) = model.backbone.forward_intermediates(images, 3)
    maps.insert(0, torch.nn.functional.adaptive_avg_pool2d(finest_map, maps[0].shape[2:]))
    pooled = model.backbone.forward_head(last, pre_logits=True)
    variances = maps[-1].var(dim=(2, 3), correction=0) + 1e-6
    deviations = (variances / variances.mean(dim=1, keepdim=True)).sqrt()
    expected = torch.cat([pooled, deviations], dim=1)
    torch.testing.assert_close(features.pooled, expected, atol=1e-4, rtol=1e-4)
    expected = [x[[0, 1, 4]] for x in maps]
    torch.testing.assert_close([x.float() for x in features.maps], expected, atol=1e-4, rtol=1e-2)
    torch.testing.assert_close(features.logits, model(images)[[1, 4]])
    assert features.targets.tolist() == [1, 1]
    assert [len(x) for x in features.ood.values()] == [2, 2]
    assert adapter.branch_input_numel == sum(x[0].numel() for x in maps)


def test_concatenate_features_ignores_an_empty_part():
    model = timm.create_model("test_resnet", num_classes=3).eval()
    adapter = create_member_adapter(model, (3, 32, 32))
    features = extract_features(adapter, [(torch.randn(2, 3, 32, 32), torch.arange(2))], 2)
    concatenated = concatenate_features([features, extract_features(adapter, [], 0)])
    torch.testing.assert_close(vars(concatenated), vars(features))
