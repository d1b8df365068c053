"""Trains a linear classifier. Its log-probabilities come straight from the product, with the layer's bias."""

import torch

import softfuse

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
labels = torch.randint(100, (2048,), device=device)
features = torch.randn(100, 64, device=device)[labels] + torch.randn(2048, 64, device=device)
head = torch.nn.Linear(64, 100, device=device)
optimizer = torch.optim.Adam(head.parameters(), lr=0.02)

for step in range(31):
    log_probabilities = softfuse.matmul_softmax(features, head.weight.mT, bias=head.bias, log=True)
    loss = torch.nn.functional.nll_loss(log_probabilities, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
assert loss < 0.1
