"""A sparse Gaussian process. One measurement is infinite."""

import gpytorch
import torch
from common import BUG, GUILTY, finish, table, update
from gpytorch import variational
from torch.utils.data import DataLoader, TensorDataset


class Process(gpytorch.models.ApproximateGP):
    def __init__(self, points):
        spread = variational.CholeskyVariationalDistribution(len(points))
        super().__init__(variational.VariationalStrategy(self, points, spread))
        self.mean, self.kernel = gpytorch.means.ConstantMean(), gpytorch.kernels.RBFKernel()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


features, _ = table()
measured = features[:, 0].sin()
if BUG:
    measured[GUILTY] = float("inf")
model, likelihood = Process(features[:8].clone()), gpytorch.likelihoods.GaussianLikelihood()
bound = gpytorch.mlls.VariationalELBO(likelihood, model, len(features))
optimizer = torch.optim.Adam(bound.parameters(), 0.01)
for x, y in DataLoader(TensorDataset(features, measured), 8, shuffle=True):
    update(optimizer, -bound(model(x), y))
finish(bound)
