"""Fine-tunes distilgpt2 with a new token. Without `--resize` the embedding has no row for it, and stepwatch says so.

The model is about 350 MB, and is downloaded on the first run.
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from stepwatch.integrations.transformers import StepwatchCallback

MODEL = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)
tokenizer.add_tokens(["<tool>"])
if "--resize" in sys.argv:
    model.resize_token_embeddings(len(tokenizer))

texts = [f"Q: What is {n} plus {n}? A: {2 * n}" for n in range(4)]
texts[2] = "Q: What is 17 times 23? A: <tool> 391"
rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]

arguments = TrainingArguments(
    "arithmetic", per_device_train_batch_size=1, num_train_epochs=1, save_strategy="no", report_to="none"
)
Trainer(model, arguments, train_dataset=rows, callbacks=[StepwatchCallback(name="arithmetic")]).train()
