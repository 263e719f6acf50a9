"""One process reads a prompt, and another writes the answer from the compressed cache that it receives.

Run it as `torchrun --nproc-per-node 2 examples/prefill_and_decode.py`; it needs the `transformers` extra.
With a GPU for each process it uses NCCL, and else gloo on the CPU.
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import bitpress as bp

PREFILL, DECODE = 0, 1
LIST = " ".join(f"Shelf {n} holds {n * 7 % 11 + 2} jars." for n in range(1, 31))
QUESTION = [{"role": "user", "content": f"{LIST} What do the shelves hold?"}]


def prefill(model, prompt, cache):
    """Leaves the last token to `generate`, which needs one to start from."""
    model(prompt[:, :-1], past_key_values=cache, logits_to_keep=1)
    return cache


def decode(model, prompt, cache, tokens):
    mask = torch.ones_like(prompt)
    output = model.generate(
        prompt, attention_mask=mask, past_key_values=cache, max_new_tokens=tokens, do_sample=False
    )
    return output[0, prompt.shape[1] :].tolist()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=30)
    options = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)

    if dist.get_rank() == PREFILL:
        prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
        prompt = prompt["input_ids"].to(device)
        cache = prefill(model, prompt, bp.hf.CompressedCache(model.config))
        bp.transfer.send(prompt, DECODE)
        cache.send(DECODE)
        alone = decode(
            model, prompt, prefill(model, prompt, DynamicCache(config=model.config)), options.tokens
        )
        if bp.transfer.recv(DECODE).tolist() != alone:
            raise SystemExit(f"a single process writes another text: {tokenizer.decode(alone)!r}")
        print("The text equals that of a single process.")
    elif dist.get_rank() == DECODE:
        prompt = bp.transfer.recv(PREFILL, device)
        cache = bp.hf.CompressedCache.recv(PREFILL, model.config, device)
        print(f"Received {cache.get_seq_length()} tokens, held in {cache.nbytes / 2**20:.1f} MiB.")
        answer = decode(model, prompt, cache, options.tokens)
        print(tokenizer.decode(answer, skip_special_tokens=True), flush=True)
        bp.transfer.send(torch.tensor(answer), PREFILL)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
