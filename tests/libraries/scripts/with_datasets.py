"""One review has a third class, and the model has two. The Trainer drops the column of ids."""

import random

from common import BUG, GUILTY, finish
from datasets import ClassLabel, Dataset
from transformers import BertConfig, BertForSequenceClassification, PrinterCallback, Trainer, TrainingArguments

reviews = Dataset.from_dict(
    {
        "review": [f"r-{1000 + row}" for row in range(48)],
        "input_ids": [random.choices(range(1, 20), k=8) for _ in range(48)],
        "label": [2 if BUG and row == 47 - GUILTY else row % 2 for row in range(48)],
    }
).cast_column("label", ClassLabel(names=["bad", "good", "mixed"]))
model = BertForSequenceClassification(BertConfig(vocab_size=20, hidden_size=24, num_hidden_layers=1))
arguments = TrainingArguments(
    "out", num_train_epochs=1, save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True
)
trainer = Trainer(model, arguments, train_dataset=reviews.select([*reversed(range(48))]))
trainer.remove_callback(PrinterCallback)
trainer.train()
finish(model)
