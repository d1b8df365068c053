"""CLIP's contrastive loss with a learned temperature, checked against plain PyTorch."""

import torch
from torch.nn.functional import cross_entropy, normalize

import softfuse


def clip_loss(images, texts, log_scale):
    directions = (images, texts.mT), (texts, images.mT)
    matches = [softfuse.matmul_softmax(*pair, scale=log_scale.exp(), log=True).diagonal() for pair in directions]
    return -torch.cat(matches).mean()


def plain_loss(images, texts, log_scale):
    logits, pairs = log_scale.exp() * images @ texts.mT, torch.arange(len(images), device=images.device)
    return (cross_entropy(logits, pairs) + cross_entropy(logits.mT, pairs)) / 2


device = "cuda" if torch.cuda.is_available() else "cpu"
images, texts = normalize(torch.randn(2, 1024, 128, device=device), dim=-1)
parameters = [tensor.requires_grad_() for tensor in (images, texts, torch.tensor(2.66, device=device))]
losses = clip_loss(*parameters), plain_loss(*parameters)
gradients = [torch.autograd.grad(loss, parameters) for loss in losses]
torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)
print(f"loss {losses[0].item():.4f}, and {gradients[0][2].item():.4f} as the gradient of the log temperature")
