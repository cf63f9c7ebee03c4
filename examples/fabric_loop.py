"""Fabric on two ranks under a safe name. With --mistake only rank 0 saves, which would hang, and is told so."""

import sys

import torch
from lightning_fabric import Fabric
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_safe  # noqa: F401  (it adds the `safe_` names)

fabric = Fabric(accelerator="cpu", devices=2, strategy="safe_ddp")
fabric.launch()

torch.manual_seed(0)
pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
batches = fabric.setup_dataloaders(DataLoader(TensorDataset(pixels[:1500], digits[:1500]), batch_size=16, shuffle=True))
network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
model, optimizer = fabric.setup(network, torch.optim.Adam(network.parameters(), lr=0.01))

for _ in range(5):
    for x, y in batches:
        optimizer.zero_grad()
        fabric.backward(nn.functional.cross_entropy(model(x), y))
        optimizer.step()
    if fabric.is_global_zero or "--mistake" not in sys.argv:
        fabric.save("digits.ckpt", {"model": model})

with torch.no_grad():
    fabric.print(f"test accuracy: {(model(pixels[1500:]).argmax(1) == digits[1500:]).float().mean():.1%}")
