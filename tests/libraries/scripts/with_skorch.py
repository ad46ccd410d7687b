"""One row has a missing value. skorch splits the rows itself."""

from common import BUG, GUILTY, finish, table
from skorch import NeuralNetClassifier
from torch import nn

features, labels = table()
if BUG:
    features[GUILTY, 2] = float("nan")
network = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3), nn.Softmax(1))
classifier = NeuralNetClassifier(network, max_epochs=3, batch_size=8, iterator_train__shuffle=True, verbose=0)
classifier.fit(features.numpy(), labels.numpy())
finish(classifier.module_)
