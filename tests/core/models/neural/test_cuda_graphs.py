import copy

import torch

from fraud_core.models.neural.cuda_graphs import GraphedForward
from tests.support.gpu import requires_gpu

pytestmark = requires_gpu


def build_network(dropout):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 64), torch.nn.Dropout(dropout), torch.nn.Linear(64, 1)
    return torch.nn.Sequential(*layers).cuda()


def test_gradients_accumulate_across_shapes_until_zero_grad():
    network = build_network(dropout=0)
    reference, forward = copy.deepcopy(network), GraphedForward(network, network.parameters())
    for row_counts in ([8, 3, 8], [3, 16], [8]):
        network.zero_grad()
        reference.zero_grad()
        for inputs in (torch.randn(row_count, 4) for row_count in row_counts):
            forward(inputs).square().sum().backward()
            reference(inputs.cuda()).square().sum().backward()
        torch.testing.assert_close(
            [parameter.grad for parameter in network.parameters()],
            [parameter.grad for parameter in reference.parameters()],
        )


def test_dropout_follows_the_seed_whether_or_not_the_call_captures():
    network, inputs = build_network(dropout=0.5), torch.ones(8, 4)
    forward = GraphedForward(network, network.parameters())
    torch.manual_seed(1)
    first, second = forward(inputs), forward(inputs)
    torch.manual_seed(1)
    assert torch.equal(forward(inputs), first)
    assert not torch.equal(first, second)
