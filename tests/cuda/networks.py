"""Models of a realistic size with random data, for the tests on a real GPU and for ``benchmarks/gpu.py``."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

CLASSES = 1000


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride, bottleneck):
        super().__init__()
        if bottleneck:
            width = outputs // 4
            first = convolution(inputs, width, 1), nn.ReLU(True), convolution(width, width, 3, stride)
            last = convolution(width, outputs, 1)
        else:
            first, last = [convolution(inputs, outputs, 3, stride)], convolution(outputs, outputs, 3)
        self.path = nn.Sequential(*first, nn.ReLU(True), last)
        self.shortcut = nn.Identity() if inputs == outputs else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.path(x) + self.shortcut(x)).relu_()


def resnet(depth):
    """ResNet-18 or ResNet-50."""
    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, blocks in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
        outputs = (256 if depth == 50 else 64) * 2**stage
        for block in range(blocks):
            layers.append(Residual(inputs, outputs, 2 if stage and not block else 1, bottleneck=depth == 50))
            inputs = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, CLASSES))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU())
        self.mlp.extend([nn.Linear(4 * width, width), nn.Dropout(0.1)])

    def forward(self, x):
        heads = self.qkv(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def gpt(layers=2, width=128):
    blocks = [Block(width) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(CLASSES, width), *blocks, nn.LayerNorm(width), nn.Linear(width, CLASSES))


def images(count, size=224):
    return TensorDataset(torch.randn(count, 3, size, size), torch.randint(CLASSES, (count,)))


def texts(count, length=128):
    return TensorDataset(*torch.randint(CLASSES, (2, count, length)))


class Classifier(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self.net(batch[0]).flatten(0, -2), batch[1].flatten())

    def configure_optimizers(self):
        trained = [weight for weight in self.trainer.model.parameters() if weight.requires_grad]
        return torch.optim.AdamW(trained, lr=1e-4, fused=True)


class ScaledByRow(Classifier):
    """Gives a NaN for a row of zeros."""

    def training_step(self, batch, batch_idx):
        scores = self.net(batch[0]).flatten(1) / batch[0].flatten(1).abs().amax(1, keepdim=True)
        return functional.cross_entropy(scores.view(-1, CLASSES), batch[1].flatten())


# Too large to replay whole: a function that makes the network with so many samples, and the batch size.
LARGE = {
    "ResNet-50": (lambda count: (resnet(50), images(count)), 128),
    "A GPT of 100 million parameters on 512 tokens": (lambda count: (gpt(14, 768), texts(count, 512)), 32),
}
