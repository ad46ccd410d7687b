"""One row has a category that its column's embedding lacks."""

import torch
from common import BUG, GUILTY, finish, table
from pytorch_tabnet.tab_model import TabNetClassifier

features, labels = table()
features[:, 5] = torch.randint(4, (len(features),))
if BUG:
    features[GUILTY, 5] = 4
classifier = TabNetClassifier(cat_idxs=[5], cat_dims=[4], verbose=0, device_name="cpu")
classifier.fit(features.numpy(), labels.numpy(), max_epochs=2, batch_size=16, virtual_batch_size=8)
finish(classifier.network)
