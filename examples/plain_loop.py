"""A loop in plain PyTorch, with one line added. With --mistake it never clears its gradients, and is told so."""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_safe

lightning_safe.watch()  # Or leave this out, and start the script with `lightning-safe run`.

torch.manual_seed(0)
pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
batches = DataLoader(TensorDataset(pixels[:1500], digits[:1500]), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for _ in range(10):
    for x, y in batches:
        if "--mistake" not in sys.argv:
            optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

with torch.no_grad():
    print(f"test accuracy: {(model(pixels[1500:]).argmax(1) == digits[1500:]).float().mean():.1%}")
