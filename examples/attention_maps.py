"""Draws BERT's attention maps for a sentence, computed by softfuse from the model's Q and K.

    python examples/attention_maps.py "The cat sat on the mat because it was tired."

For a GPU that cannot download the model, add `--save qk.pt` on a machine that can, and run with
`--load qk.pt` there. Needs the `examples` extra.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

import softfuse

MODEL = "google-bert/bert-base-uncased"


@torch.no_grad()
def record(sentence):
    """The tokens, and every layer's Q, K and attention maps as the model computes them."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL, attn_implementation="eager").eval()
    encoded = tokenizer(sentence, return_tensors="pt")
    if (count := encoded["input_ids"].shape[1]) > model.config.max_position_embeddings:
        raise SystemExit(f"The sentence has {count} tokens, and BERT takes {model.config.max_position_embeddings}.")
    outputs = model(**encoded, output_attentions=True, output_hidden_states=True)

    def project(name):
        layers = zip(model.encoder.layer, outputs.hidden_states, strict=False)
        stacked = torch.cat([getattr(layer.attention.self, name)(hidden) for layer, hidden in layers])
        return stacked.unflatten(-1, (model.config.num_attention_heads, -1))  # [layer, token, head, depth]

    tokens = tokenizer.convert_ids_to_tokens(encoded["input_ids"][0])
    return {"tokens": tokens, "q": project("query"), "k": project("key"), "maps": torch.cat(outputs.attentions)}


def draw(maps, tokens, title, path):
    figure = Figure(figsize=(14, 11), layout="constrained")
    figure.suptitle(title)
    for head, axes in enumerate(figure.subplots(3, 4).flat):
        axes.imshow(maps[head], vmin=0, vmax=1, cmap="magma")
        axes.set_title(f"head {head}")
        axes.set_xticks(range(len(tokens)), tokens, rotation=90, fontsize=8)
        axes.set_yticks(range(len(tokens)), tokens, fontsize=8)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentence", nargs="?", default="The cat sat on the mat because it was tired.")
    parser.add_argument("--layer", type=int, default=4, choices=range(12), help="the layer to draw")
    parser.add_argument("--picture", type=Path, default=Path("attention_maps.png"), help="where to draw it")
    parser.add_argument("--save", type=Path, help="also save Q, K and the model's maps to this file")
    parser.add_argument("--load", type=Path, help="take them from this file instead of the model")
    args = parser.parse_args()
    for path in (args.picture, args.save):
        if path and path.exists():
            parser.error(f"{path} exists. Remove it, or name another file")

    recorded = torch.load(args.load) if args.load else record(args.sentence)
    if args.save:
        torch.save(recorded, args.save)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k = (recorded[name].to(device, torch.float16).transpose(1, 2) for name in "qk")
    scale = q.shape[-1] ** -0.5
    maps = softfuse.matmul_softmax(q, k.mT, scale=scale).float().cpu()
    print(softfuse.explain(softfuse.matmul_softmax, q, k.mT, scale=scale))

    # Rounding Q and K to float16 moves a logit by up to about 0.01, and so a probability by 1%.
    torch.testing.assert_close(maps, recorded["maps"], rtol=0.02, atol=1.2e-7)
    worst = (maps - recorded["maps"]).abs().max()
    print(f"All {maps.shape[0] * maps.shape[1]} maps match the model's, within {worst:.1e}.")
    draw(maps[args.layer], recorded["tokens"], f"{MODEL}, layer {args.layer}", args.picture)
    print(f"Drew layer {args.layer} in {args.picture}.")


if __name__ == "__main__":
    main()
