"""A ready-made score_mod, and one written here, through a prompt and then a decoding step."""

import torch

import softfuse

device = "cuda" if torch.cuda.is_available() else "cpu"
heads, length, window = 8, 300, 128
q, k, v = torch.randn(3, 1, heads, length, 64, dtype=torch.float16, device=device)
slopes = 2 ** -torch.arange(1.0, heads + 1, device=device)


def local_alibi(row_offset):
    def keep_recent_and_first(score, batch, head, row, column):
        """The first four tokens stay visible after they leave the window."""
        return torch.where((row + row_offset - column < window) | (column < 4), score, -torch.inf)

    return softfuse.mods.compose(softfuse.mods.alibi(slopes, row_offset=row_offset), keep_recent_and_first)


prompt = softfuse.attention(q, k, v, causal=True, score_mod=local_alibi(0))
step = softfuse.attention(q[:, :, -1:], k, v, score_mod=local_alibi(length - 1))
torch.testing.assert_close(step, prompt[:, :, -1:], rtol=0, atol=4e-3)
print("Decoding the last token from the cache gives the prompt's last row.")
