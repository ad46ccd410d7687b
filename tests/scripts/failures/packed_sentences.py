"""An LSTM tagger whose collate function sorts by length. One sentence holds a word that the vocabulary lacks."""

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence


def collate_fn(data):
    data.sort(key=lambda pair: len(pair[0]), reverse=True)
    sentences, labels = zip(*data, strict=True)
    return pad_sequence([torch.LongTensor(s) for s in sentences]), [len(s) for s in sentences], torch.tensor(labels)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.out = nn.Embedding(100, 8), nn.LSTM(8, 8), nn.Linear(8, 2)

    def forward(self, text, lengths):
        embedded = self.embedding(text)  # guilty
        _, (hidden, _) = self.lstm(pack_padded_sequence(embedded, lengths))
        return self.out(hidden[-1])


rng = np.random.default_rng(0)
corpus = [(rng.integers(1, 100, rng.integers(3, 15)).tolist(), n % 2) for n in range(200)]
corpus[133][0][1] = 100
model = Tagger()
optimizer = torch.optim.Adam(model.parameters())
for text, lengths, labels in torch.utils.data.DataLoader(corpus, 8, shuffle=True, collate_fn=collate_fn):
    optimizer.zero_grad()
    nn.CrossEntropyLoss()(model(text, lengths), labels).backward()
    optimizer.step()
