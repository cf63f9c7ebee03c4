"""Fine-tunes a Hugging Face model in mixed precision, on batches straight from its tokenizer.

With ``--add-token`` it adds a token to the tokenizer but not to the embedding, to show that finding.
"""

import argparse

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lightning_safe import SafeTrainer

REVIEWS = [
    (f"The {subject} was {word}.", label)
    for subject in ("film", "meal", "hotel", "<brand> phone")
    for label, words in enumerate([("awful", "dull"), ("lovely", "superb")])
    for word in words
]


class Sentiment(pl.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2).train()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--add-token", action="store_true")
    options = parser.parse_args()
    pl.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if options.add_token:
        tokenizer.add_tokens(["<brand>"])

    def collate(reviews):
        texts, labels = zip(*reviews, strict=True)
        batch = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        batch["labels"] = torch.tensor(labels)
        return batch

    precision = "16-mixed" if torch.cuda.is_available() else "bf16-mixed"
    trainer = SafeTrainer(
        devices=1, precision=precision, max_steps=options.steps, logger=False, enable_checkpointing=False
    )
    trainer.fit(Sentiment(options.model), DataLoader(REVIEWS, batch_size=8, shuffle=True, collate_fn=collate))
    print(f"loss after {trainer.global_step} steps: {trainer.callback_metrics['loss']:.3f}")


if __name__ == "__main__":
    main()
