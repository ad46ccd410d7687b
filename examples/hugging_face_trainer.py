"""The Hugging Face Trainer. One score is missing. The Trainer's log hides the NaN loss; stepwatch names the row."""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from stepwatch.integrations.transformers import StepwatchCallback

torch.manual_seed(0)
reviews = [{"input_ids": text, "labels": text[0].item() / 100} for text in torch.randint(1, 100, (256, 12))]
reviews[77]["labels"] = float("nan")

config = BertConfig(
    vocab_size=100, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64, num_labels=1
)
trainer = Trainer(
    model=BertForSequenceClassification(config),
    args=TrainingArguments("reviews", num_train_epochs=1, logging_steps=8, save_strategy="no", report_to="none"),
    train_dataset=reviews,
    callbacks=[StepwatchCallback(name="reviews")],
)
trainer.train()
