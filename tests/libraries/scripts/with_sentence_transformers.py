"""One pair of sentences has no score."""

import random

from common import BUG, GUILTY, finish
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss
from transformers import BertConfig, BertModel, BertTokenizer, PrinterCallback

words = ["red", "green", "small", "large", "boat", "house", "tree", "road"]
vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
BertTokenizer(vocabulary).save_pretrained("bert")
BertModel(BertConfig(vocab_size=len(vocabulary), hidden_size=24, num_hidden_layers=1)).save_pretrained("bert")
columns = {side: [" ".join(random.choices(words, k=random.randint(4, 9))) for _ in range(48)] for side in "ab"}
scores = [float("nan") if BUG and row == GUILTY else random.random() for row in range(48)]
model = SentenceTransformer("bert", device="cpu")
arguments = SentenceTransformerTrainingArguments(
    "out", num_train_epochs=1, save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True
)
data = Dataset.from_dict({**columns, "score": scores})
trainer = SentenceTransformerTrainer(model, arguments, data, loss=CosineSimilarityLoss(model))
trainer.remove_callback(PrinterCallback)
trainer.train()
finish(model)
