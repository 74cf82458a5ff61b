"""Validation of real transformers and peft models, against their own loss over all rows at once."""

import math
import re
import runpy
import sys
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import olympus_obs as oo
from tests import tiny_models as tiny
from tests.jobs import killed_at, resumes_of
from tests.support import ROOT
from tests.tiny_models import collate, rows, uneven


def lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(tiny.causal(), config)


def prompt_tuned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(tiny.causal(), config)


def shifted(logits, labels):
    return logits[:, :-1], labels[:, 1:]


def unshifted(logits, labels):
    return logits, labels


# A model, its kind of labels, and how its logits meet them.
MODELS = {
    "causal": (tiny.causal, "same", shifted),
    "causal, on answers only": (tiny.causal, "answer", shifted),
    "masked": (lambda: tiny.bert("MaskedLM"), "masked", unshifted),
    "encoder-decoder": (tiny.encoder_decoder, "translation", unshifted),
    "sequence classification": (lambda: tiny.bert("SequenceClassification"), "class", unshifted),
    "token classification": (lambda: tiny.bert("TokenClassification"), "tags", unshifted),
    "experts": (tiny.experts, "same", shifted),
    "LoRA": (lora, "same", shifted),
    "LoRA with no task": (
        lambda: peft.get_peft_model(tiny.causal(), peft.LoraConfig(fan_in_fan_out=True)),
        "same",
        shifted,
    ),
    "prompt tuning": (prompt_tuned, "same", lambda logits, labels: (logits[:, 2:-1], labels)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def validated(model, loader, *metrics, **options):
    obs = oo.ObserverList(oo.Validation(loader, *metrics, **options), task=model)
    obs.end_epoch(1)
    return {name.removeprefix("validation_"): value for name, value in obs.value().items()}


@torch.no_grad()
def direct(model, samples, meet=shifted):
    batch = collate(samples)
    output = model.eval()(**batch)
    logits, labels = meet(output.logits, batch["labels"])
    right = (logits.argmax(-1) == labels)[labels != -100]
    return {"loss": output.loss.item(), "accuracy": right.double().mean().item()}


@pytest.mark.parametrize("kind", MODELS)
def test_the_values_are_the_models_own_over_all_rows(kind):
    build, labels, meet = MODELS[kind]
    model, samples = build().train(), rows(labels)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(4):  # So that the accuracy tells one way of lining up from another.
        optimizer.zero_grad()
        model(**collate(samples)).loss.backward()
        optimizer.step()
    by_default = validated(model, uneven(samples))
    metrics = oo.Perplexity(), oo.Accuracy(class_dim=-1, name="last"), oo.Accuracy()
    chosen = validated(model, uneven(samples), *metrics)
    alone = validated(model, uneven(samples), oo.Accuracy(class_dim=-1))
    assert model.training
    expected = direct(model, samples, meet)
    assert by_default == alone == pytest.approx(expected, rel=1e-5)
    more = {"perplexity": math.exp(expected["loss"]), "last": expected["accuracy"]}
    assert chosen == pytest.approx(expected | more, rel=1e-4)


def test_a_function_of_the_users_gets_rows_that_are_lined_up():
    def right(predictions, targets):
        return (predictions.argmax(1) == targets)[targets != -100]

    model = tiny.causal()
    values = validated(model, uneven(rows()), oo.Average("accuracy", right))
    assert values == pytest.approx(direct(model, rows())) and values["accuracy"] > 0


class Targets(oo.Observer):
    frequency_new_batch = 1

    def __init__(self):
        super().__init__()
        self.seen = []

    def on_end_batch(self, task, step, input=None, context=None):
        self.seen.append((context["predictions"].shape[:-1], context["targets"]))


@pytest.mark.parametrize("kind", ["causal, on answers only", "masked", "prompt tuning"])
@pytest.mark.parametrize("seed", range(4))
def test_half_precision_lines_up_alike(kind, seed):
    torch.manual_seed(seed)
    build, labels, meet = MODELS[kind]
    model, batch, targets = build().bfloat16(), collate(rows(labels)), Targets()
    validated(model, [batch], targets)
    ((shape, given),) = targets.seen
    places, expected = meet(torch.arange(given.numel()).view(shape), batch["labels"])
    assert given.flatten()[places].equal(expected)
    assert (given != -100).sum() == (expected != -100).sum()


def test_autocast_and_a_tokenizers_batches():
    model, loader = tiny.causal(), map(hf.BatchEncoding, uneven(rows()))
    values = validated(model, loader, within=lambda: torch.autocast("cpu", torch.bfloat16))
    with torch.autocast("cpu", torch.bfloat16):
        assert values["loss"] == pytest.approx(direct(model, rows())["loss"], rel=1e-3)
    assert values["loss"] != pytest.approx(direct(model, rows())["loss"], rel=1e-6)


def test_an_auxiliary_loss_does_not_hide_the_shift():
    model = tiny.experts(output_router_logits=True, router_aux_loss_coef=0.5)
    assert validated(model, [collate(rows())]) == pytest.approx(direct(model, rows()))


def test_a_first_batch_with_nothing_to_predict_settles_nothing():
    model, empty = tiny.causal(), collate(rows()[:2])
    empty["labels"].fill_(-100)
    assert validated(model, [empty, *uneven(rows())]) == pytest.approx(direct(model, rows()))


def test_a_compiled_model_is_seen_into_and_then_runs_compiled():
    graphs, model = [], tiny.causal()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    batch = collate(rows())
    loader = [{key: item[at : at + 4] for key, item in batch.items()} for at in (0, 4, 8)]
    first, count = validated(compiled, loader), len(graphs)
    assert first == validated(compiled, loader) == pytest.approx(direct(model, rows()))
    assert len(graphs) == count > 0


def test_a_model_with_other_labels_gives_its_loss():
    model = tiny.bert("QuestionAnswering")
    batch = {"input_ids": torch.randint(23, (5, 6))}
    starts = torch.tensor([0, 99, 2, 99, 4])  # Two answers were cut off, and do not count.
    batch |= {"start_positions": starts, "end_positions": starts + 1}
    loader = [{key: item[part] for key, item in batch.items()} for part in (slice(4), slice(4, 5))]
    assert validated(model, loader) == {"loss": pytest.approx(model.eval()(**batch).loss.item())}


def test_a_model_with_no_labels_gives_its_loss():
    sizes = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "image_size": 16}
    model = hf.ViTMAEForPreTraining(hf.ViTMAEConfig(**tiny.SIZES, **sizes, patch_size=4))
    batch = {"pixel_values": torch.randn(5, 3, 16, 16), "noise": torch.rand(5, 16)}
    loader = [{key: item[part] for key, item in batch.items()} for part in (slice(4), slice(4, 5))]
    assert validated(model, loader) == {"loss": pytest.approx(model.eval()(**batch).loss.item())}


def test_a_loss_over_what_a_mask_picks_counts_by_that():
    model = hf.ElectraForPreTraining(hf.ElectraConfig(**tiny.SIZES, embedding_size=16))
    samples = rows("tags")
    loader = [collate(samples[:1]), *uneven(samples[1:])]  # The first batch has no padding.
    own = model.eval()(**collate(samples)).loss.item()
    assert validated(model, loader) == {"loss": pytest.approx(own)}


def test_a_tuple_of_loss_and_logits():
    model, loader = tiny.causal(), [batch | {"return_dict": False} for batch in uneven(rows())]
    assert validated(model, loader) == pytest.approx(direct(model, rows()))


def own_shift(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize("loss_fn", [own_shift, F.cross_entropy])
def test_a_loss_fn_may_shift_or_leave_that_to_validation(loss_fn):
    model = tiny.causal()
    values = validated(model, uneven(rows()), loss_fn=loss_fn)
    assert values == pytest.approx(direct(model, rows()))


def test_a_loss_fn_that_forgets_the_shift_is_told():
    with pytest.warns(oo.ObserverWarning, match="loss_fn holds each position to its own label"):
        validated(tiny.causal(), uneven(rows()), loss_fn=lambda p, t: F.cross_entropy(p.mT, t))


@pytest.mark.filterwarnings("error::olympus_obs.ObserverWarning")
@pytest.mark.parametrize(
    "context", [oo.next_token, lambda *_: {}, lambda p, t: {"predictions": p, "targets": t}]
)
def test_a_step_that_returns_the_models_loss(context):
    def step(batch):
        output = model(**batch)
        return {"loss": output.loss, **context(output.logits, batch["labels"])}

    model = tiny.causal()
    values, expected = validated(None, uneven(rows()), step=step), direct(model, rows())
    assert values == pytest.approx({name: expected[name] for name in ("loss", *values)})


def test_a_loss_over_padded_tokens_that_cannot_be_seen_is_refused():
    fused = Bigrams(lambda p, t: torch.tensor(by_hand(p, t).item() + 1))
    for options in ({}, {"step": lambda batch: {"loss": fused(**batch).loss}}):
        with pytest.raises(ValueError, match="'tokens'"):
            validated(fused, uneven(rows()), oo.Loss(), **options)


class Bigrams(nn.Module):
    """A causal model whose loss is written in another way."""

    def __init__(self, loss):
        super().__init__()
        self.table, self.loss = nn.Embedding(23, 23), loss

    def forward(self, input_ids, attention_mask, labels=None):
        logits = self.table(input_ids)
        loss = None if labels is None else self.loss(*shifted(logits, labels))
        return hf.modeling_outputs.CausalLMOutput(loss, logits)


def by_hand(logits, labels):
    return -logits.log_softmax(-1).gather(2, labels.clamp(0)[..., None])[labels != -100].mean()


WEIGHTS = torch.linspace(0.5, 3, 23)
LOSSES = {
    "by hand": by_hand,
    "transposed": lambda p, t: F.cross_entropy(p.mT, t),
    "selected": lambda p, t: F.cross_entropy(p[t != -100], t[t != -100]),
    "nll": lambda p, t: F.nll_loss((p / 2).log_softmax(-1).mT, t),
    "weighted": lambda p, t: F.cross_entropy(p.mT, t, WEIGHTS),
    "unreduced": lambda p, t: F.cross_entropy(p.mT, t, reduction="none")[t != -100].mean(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_other_ways_to_write_the_loss(loss):
    model = Bigrams(LOSSES[loss])
    values = validated(model, uneven(rows("answer")))
    assert values == pytest.approx(direct(model, rows("answer")))


@pytest.mark.parametrize("options", [None, {}, {"ignore_index": 0}], ids=str)
def test_a_models_summed_loss_and_its_own_padding(options):
    metrics = [] if options is None else [oo.Accuracy(**options)]
    model = Bigrams(lambda p, t: F.cross_entropy(p.mT, t, ignore_index=0, reduction="sum"))
    loader = [batch | {"labels": batch["input_ids"]} for batch in uneven(rows())]
    values = validated(model, loader, *metrics)
    model.loss = by_hand
    assert values == pytest.approx(direct(model, rows()))


@pytest.mark.parametrize("metrics", [(), (oo.Accuracy(), oo.Accuracy(2, class_dim=-1), oo.F1(23))])
@pytest.mark.parametrize(
    "model", [Bigrams(by_hand).bfloat16(), Bigrams(lambda p, t: by_hand(p, t) + 1)]
)
def test_what_cannot_be_seen_has_no_accuracy_and_one_warning(model, metrics):
    obs = oo.ObserverList(oo.Validation(uneven(rows()), *metrics), task=model)
    with pytest.warns(oo.ObserverWarning, match=r"step=.*next_token") as caught:
        for epoch in (1, 2):
            obs.end_epoch(epoch)
    assert (list(obs.value()), len(caught)) == (["validation_loss"], 1)


def test_the_lora_example_checks_itself_on_a_local_model(tmp_path, monkeypatch, capsys):
    letters = ["<|endoftext|>", *"Ġetaoinshrdlcumfpgwybv"]
    tokenizer = hf.GPT2Tokenizer({each: i for i, each in enumerate(letters)}, [])
    for part in (tokenizer, tiny.causal()):
        part.save_pretrained(tmp_path / "model")
    options = ["--model", tmp_path / "model", "--run", tmp_path / "run", "--paragraphs", 8]
    monkeypatch.setattr(sys, "argv", ["lora.py", *map(str, options)])
    run = partial(runpy.run_path, str(ROOT / "docs/examples/lora.py"), run_name="__main__")
    with killed_at(4):
        run()
    run()
    assert resumes_of(tmp_path / "run") == [(2, {}, "unchecked")]
    printed = capsys.readouterr().out
    last = [row for row in oo.read_log(tmp_path / "run") if "validation_perplexity" in row][-1]
    directly = float(re.search(r"Computed directly: perplexity ([\d.]+)", printed)[1])
    assert last["validation_perplexity"] == pytest.approx(directly, rel=1e-4)
    assert len(list(tmp_path.glob("run/media/sample*"))) == 2
