"""Real models of transformers and peft, small and untrained, and padded batches for them."""

import torch
import transformers as hf

VOCABULARY, LENGTHS = 23, [9, 4, 7, 3, 8, 5, 2, 9, 6, 3, 7, 4]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 16, "vocab_size": VOCABULARY, "initializer_range": 0.3}


def causal(dropout=0.1):
    config = hf.GPT2Config(
        **{"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64},
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout),
        **{"bos_token_id": 1, "eos_token_id": 1, "initializer_range": 0.3},
    )
    return hf.GPT2LMHeadModel(config)


def experts(**options):
    config = hf.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=3, **options)
    return hf.MixtralForCausalLM(config)


def bert(head, **options):
    return getattr(hf, f"BertFor{head}")(hf.BertConfig(**SIZES, **options))


def encoder_decoder():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def rows(labels="same"):
    """Samples of unequal lengths, whose labels are their tokens or are of another kind."""
    random, found = torch.Generator().manual_seed(0), []
    for length in LENGTHS:
        ids = torch.randint(2, VOCABULARY, (length,), generator=random)
        kinds = {
            "same": ids,
            "answer": ids.masked_fill(torch.arange(length) < length // 2, -100),
            "masked": ids.masked_fill(torch.arange(length) % 2 == 0, -100),
            "translation": ids.flip(0)[: length // 2 + 1],
            "tags": ids % 2,
            "class": ids[0] % 2,
        }
        found.append({"input_ids": ids, "labels": kinds[labels]})
    return found


def collate(samples):
    def padded(key, value):
        items = [sample[key] for sample in samples]
        if not items[0].ndim:
            return torch.stack(items)
        return torch.nn.utils.rnn.pad_sequence(items, batch_first=True, padding_value=value)

    ids = padded("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": padded("labels", -100)}


def uneven(samples):
    return [collate(samples[:5]), collate(samples[5:6]), collate(samples[6:])]
