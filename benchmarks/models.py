"""Times ViT-B/16 and BERT-base end to end, with seeded weights. Needs the `transformers` extra."""

from statistics import median

import torch
import transformers
from torch.utils.benchmark import Timer

from softfuse import huggingface

CONTENDERS = [("softfuse", True), ("eager", True), ("softfuse", False), ("sdpa", False)]


def inputs(name):
    if name == "vit":
        return {"pixel_values": torch.randn(64, 3, 224, 224, device="cuda").half()}
    lengths = torch.randint(192, 385, (32, 1), device="cuda")
    return {
        "input_ids": torch.randint(30000, (32, 384), device="cuda"),
        "attention_mask": torch.arange(384, device="cuda") < lengths,
    }


@torch.inference_mode()
def main():
    huggingface.register()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, float16, microseconds")
    for name in ("vit", "bert"):
        with torch.device("cuda"):
            model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name)).half().eval()
        batch = inputs(name)
        times = {contender: [] for contender in CONTENDERS}
        # In rotation, since a GPU slows as it warms.
        for implementation, maps in 5 * CONTENDERS:
            model.set_attn_implementation(implementation)
            timer = Timer(
                "model(**batch, output_attentions=maps)", globals={"model": model, "batch": batch, "maps": maps}
            )
            times[implementation, maps].append(timer.timeit(10).mean * 1e6)
        for (implementation, maps), laps in times.items():
            print(f"{name:<6}{implementation:<10}{'with' if maps else 'without'} maps {median(laps):.0f}", flush=True)


if __name__ == "__main__":
    main()
