"""Trains on every core of a TPU if there is one, and otherwise on two devices of XLA's CPU runtime."""

import os
from pathlib import Path

GOOGLE = "0x1ae0"
TPU_CHIPS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def has_tpu():
    """Looks at the PCI bus, since torch-xla's own check asks the cloud metadata service."""
    cards = Path("/sys/bus/pci/devices").glob("*")
    return any(
        (card / "vendor").read_text().strip() == GOOGLE and (card / "device").read_text().strip() in TPU_CHIPS
        for card in cards
    )


def main():
    if not has_tpu():
        os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v4-8")
        os.environ.setdefault("CPU_NUM_DEVICES", "2")

    import pytorch_lightning as pl
    from digits_ddp import Classifier, digits

    from lightning_safe import SafeXLAStrategy

    pl.seed_everything(0)
    train, test = digits()
    trainer = pl.Trainer(strategy=SafeXLAStrategy(), max_epochs=10, logger=False, enable_checkpointing=False)
    trainer.fit(model := Classifier(), train)
    [scores] = trainer.test(model, test, verbose=False)
    print(f"test accuracy: {scores['accuracy']:.1%}")


if __name__ == "__main__":
    main()
