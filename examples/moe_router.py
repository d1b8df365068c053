"""A mixture-of-experts router. One call gives the gates, and the logsumexp for the router's z-loss."""

import torch

import softfuse

device = "cuda" if torch.cuda.is_available() else "cpu"
tokens = torch.randn(4096, 512, dtype=torch.bfloat16, device=device)
router = torch.nn.Linear(512, 64, bias=False, dtype=torch.bfloat16, device=device)

gates, lse = softfuse.matmul_softmax(tokens, router.weight.mT, out_dtype=torch.float32, return_lse=True)
weights, experts = gates.topk(2)
load = torch.bincount(experts.flatten(), minlength=64) / experts.numel()
balance_loss, z_loss = 64 * (load * gates.mean(0)).sum(), lse.square().mean()
(balance_loss + 1e-3 * z_loss).backward()
print(
    f"balance loss {balance_loss.item():.3f}, z-loss {z_loss.item():.1f}, gradient norm {router.weight.grad.norm():.3f}"
)
