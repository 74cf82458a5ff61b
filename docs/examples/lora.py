"""Fine-tunes distilgpt2 with LoRA on a CPU, in a plain loop with padded batches.

It learns from a text file's paragraphs, by default those of Python's language reference. It needs
transformers and peft, and downloads the model. Kill it and start it again, and it goes on.
"""

import argparse
import math
import random
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader

import olympus_obs as oo

LENGTH, ROWS, HELD_OUT = 64, 4, 50
PROMPT = "A class definition"


def paragraphs(path):
    text = path.read_text(encoding="utf-8-sig") if path else "\n\n".join(topics.values())
    found = sorted({" ".join(block.split()) for block in text.split("\n\n")})
    found = [each for each in found if len(each) > 60 and each[0].isupper() and each[-1] == "."]
    if len(found) <= HELD_OUT:
        raise SystemExit(
            f"{path} has {len(found)} paragraphs, and more than {HELD_OUT} are needed."
        )
    random.Random(0).shuffle(found)
    return found


@torch.no_grad()
def directly(model, samples):
    """Perplexity and accuracy, from one sample at a time and so with no padding."""
    loss = right = count = 0
    for sample in samples:
        ids = torch.tensor(sample["input_ids"])
        logits = model.eval()(input_ids=ids[None]).logits[0, :-1]
        loss += F.cross_entropy(logits, ids[1:], reduction="sum").item()
        right += (logits.argmax(1) == ids[1:]).sum().item()
        count += len(logits)
    return math.exp(loss / count), right / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--run", type=Path, default="runs/lora")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--paragraphs", type=int, default=200, help="how many to train on")
    args = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    texts = paragraphs(args.text)[: HELD_OUT + args.paragraphs]
    samples = [tokenizer(text, truncation=True, max_length=LENGTH) for text in texts]
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    loader = DataLoader(samples[HELD_OUT:], ROWS, shuffle=True, collate_fn=collate)
    held_out = DataLoader(samples[:HELD_OUT], ROWS, collate_fn=collate)

    base = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
    model = peft.get_peft_model(base, lora).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-3)

    def sample():
        prompt = tokenizer(PROMPT, return_tensors="pt")
        options = {"max_new_tokens": 30, "do_sample": True, "top_k": 10}
        ids = model.generate(**prompt, **options, pad_token_id=tokenizer.pad_token_id)
        print(text := tokenizer.decode(ids[0], skip_special_tokens=True))
        return {"sample": oo.Text(text)}

    objects = {"model": model, "optimizer": optimizer}
    checkpointer = oo.Checkpointer(args.run, objects, trainable_only=True)
    obs = oo.ObserverList(
        oo.Loss(),
        oo.Accuracy(),
        oo.Speed(),
        oo.Progress(),
        oo.Validation(held_out, oo.Perplexity(), oo.Accuracy(), at_start=True),
        oo.Evaluate(sample),
        oo.Logger(args.run),
        checkpointer.every(global_step=20, epoch=1),
        task=model,
        parameters=args,
    )
    for _ in obs.epochs(args.epochs):
        for batch in obs.batches(loader):
            output = model(**batch)
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            obs.record(loss=output.loss, **oo.next_token(output.logits, batch["labels"]))
    values = obs.report()

    perplexity, accuracy = directly(model, samples[:HELD_OUT])
    print(f"Computed directly: perplexity {perplexity:.4f}, accuracy {accuracy:.4f}")
    assert math.isclose(values["validation_perplexity"], perplexity, rel_tol=1e-4)
    assert math.isclose(values["validation_accuracy"], accuracy, abs_tol=1e-3)

    whole = args.run / "model.safetensors"
    checkpointer.export(whole)
    for path in (checkpointer.latest_path, whole):
        print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
