"""Create AM-MSFF with timm, and check that it initially computes the same logits as its backbone.

python examples/create_with_timm.py
"""

import timm
import torch

import pestzoo  # noqa: F401 (the import registers the models with timm)

model = timm.create_model("am_msff_r18", pretrained=True).eval()
backbone = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
images = torch.randn(2, 3, 200, 300)
with torch.no_grad():
    torch.testing.assert_close(model(images), backbone(images), atol=1e-4, rtol=0)
print("The new model's logits equal its backbone's.")

# `num_classes` replaces the classifier. `msff=False` removes a module, as in the paper's ablation.
ablated_model = timm.create_model("am_msff_r18", pretrained=True, num_classes=102, msff=False)
print("Logits:", tuple(ablated_model(images).shape))

# `features_only=True` returns one feature map per stage, for detection or segmentation.
feature_extractor = timm.create_model("am_msff_r18", pretrained=True, features_only=True)
print("Feature maps:", [tuple(feature_map.shape) for feature_map in feature_extractor(images)])
