"""Peak memory of the LM head and the loss over one pack: forward, entropy and backward.

python benchmarks/head_memory.py [--tokens 32768] [--mode chunk|eager]
"""

import argparse
import json
import sys
import time

import torch
from peak import peak_bytes

from xdapo.algo.loss import LossInputs, policy_loss
from xdapo.config import PolicyLoss
from xdapo.model.logprobs import score_logits
from xdapo.trainer.head import score_in_chunks

GB = 1e9
LIMIT_GB = 2.0


def peak(device):
    return torch.cuda.max_memory_allocated() if device == "cuda" else peak_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--hidden", type=int, default=896)
    parser.add_argument("--chunk-tokens", type=int, default=512)
    parser.add_argument("--mode", choices=["chunk", "eager"], default="chunk")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_default_device(device)
    torch.manual_seed(0)

    head = torch.nn.Linear(args.hidden, args.vocabulary, bias=False)
    # A gradient is already there, as for every pack of an update but the first: the dearer case.
    head.weight.grad = torch.zeros_like(head.weight)
    before, started = peak(device), time.perf_counter()

    hidden = torch.randn(args.tokens, args.hidden, requires_grad=True)
    targets = torch.randint(args.vocabulary, (args.tokens,))
    ones = torch.ones(args.tokens)
    if args.mode == "chunk":
        new, entropy = score_in_chunks(hidden, head, targets, ones, args.chunk_tokens)
    else:
        new, entropy = score_logits(head(hidden), targets, ones)
    old = new.detach()
    inputs = LossInputs(
        new, old, old, torch.randn(args.tokens), ones / args.tokens, [args.tokens], entropy
    )
    policy_loss(PolicyLoss(entropy_coef=0.01), inputs).loss.backward()

    extra = (peak(device) - before) / GB
    logits = args.tokens * args.vocabulary * 4 / GB
    result = {
        **vars(args),
        "device": device,
        "beyond_weights_and_gradients_gb": round(extra, 3),
        "full_logits_gb": round(logits, 2),
        "share_of_full_logits": round(extra / logits, 3),
        "gradient_norm": head.weight.grad.norm().item(),
        "seconds": round(time.perf_counter() - started),
    }
    print(json.dumps(result, indent=2))
    return 0 if extra < LIMIT_GB else 1


if __name__ == "__main__":
    sys.exit(main())
