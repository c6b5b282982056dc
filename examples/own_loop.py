"""Use a pestzoo model and loss in a plain PyTorch training loop.

    python examples/own_loop.py [DIRECTORY]

DIRECTORY has one subdirectory of images per class. Without it, the script draws synthetic leaves.
"""

import sys
from pathlib import Path

import timm
import torch
from drawn_leaves import draw_leaves
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import pestzoo

if len(sys.argv) > 1:
    data_directory = Path(sys.argv[1])
else:
    data_directory = draw_leaves(Path("runs/example-leaves"), per_class=32)
dataset = ImageFolder(data_directory, timm.data.create_transform(96))
loader = DataLoader(dataset, batch_size=16, shuffle=True, drop_last=True)

torch.manual_seed(0)
model = timm.create_model("am_msff_r18", pretrained=True, num_classes=len(dataset.classes))
# timm's optimizer factory excludes GeM's exponent and the normalization layers from weight decay.
optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=5e-4, weight_decay=0.01)
# This loss is a drop-in replacement for torch.nn.CrossEntropyLoss().
criterion = pestzoo.BalancedFocalLoss()

for epoch in range(1, 4):
    total_loss = 0.0
    for images, targets in loader:
        loss = criterion(model(images), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total_loss += loss.item()
    print(f"Epoch {epoch}: loss {total_loss / len(loader):.3f}")
