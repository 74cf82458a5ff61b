"""Mistakes inside a model or at its loss, and their sound look-alikes."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.health.cases import WIDTH, Cases, accuracy, batched, blobs, drawn, mlp, module, train
from tests.runner.loops import evaluate, sgd, update

cases = Cases()
(X, Y), HELD_OUT = blobs(), blobs(64, 1)
SEQUENCES = X.view(-1, 4, 4)
GENERATOR = torch.Generator().manual_seed(0)
TOKENS = torch.randint(1, 4, (96, 11), generator=GENERATOR).cumsum(1) % 12 + 1
LENGTHS = torch.randint(3, 9, (96, 1), generator=GENERATOR)
PADDED = TOKENS * (torch.arange(11) < LENGTHS)


@cases.twins("wrong-loss-input", "tanh")
def a_tanh_on_the_logits(bug):
    train(
        mlp(),
        loss_fn=lambda scores, y: F.cross_entropy(scores.tanh() if bug else 5 * scores.tanh(), y),
    )


@cases.twins("wrong-loss-input", "log_softmax takes logits")
def a_relu_before_log_softmax(bug):
    model = mlp().extend([nn.ReLU(inplace=True)] * bug + [nn.LogSoftmax(1)])
    train(model, loss_fn=nn.NLLLoss())


@cases.twins("wrong-loss-input", "raw scores")
def logits_for_a_distillation_loss(bug):
    criterion, soft = nn.KLDivLoss(reduction="batchmean"), X[:, :4].softmax(1)
    train(
        mlp(),
        batched(X, soft),
        loss_fn=lambda s, t: criterion((s / 2) if bug else s.log_softmax(1), t),
    )


@cases.twins("loss-broadcasts", "smooth_l1_loss")
def a_vector_against_a_column(bug):
    targets = X[:, :1] if bug else X[:, 0]
    train(mlp(outputs=1), drawn(X, targets, 3), loss_fn=lambda s, t: F.smooth_l1_loss(s[:, 0], t))


@cases.twins("loss-broadcasts", "(16, 16)")
def a_squared_error_written_out(bug):
    targets = X[:, 0] if bug else X[:, :1]
    train(mlp(outputs=1), drawn(X, targets, 3), loss_fn=lambda s, t: ((t - s) ** 2).mean().sqrt())


@cases.sound
def broadcasts_that_are_meant():
    def loss_fn(scores, targets):
        pairs = ((scores - scores.T) - (targets[:, None] - targets)).square().mean()
        nearest = (scores - targets).abs().min(1)[0].mean()
        return pairs + nearest + F.mse_loss(scores, torch.zeros(1).expand_as(scores))

    train(mlp(outputs=1), drawn(X, X[:, 0], 3), loss_fn=loss_fn)


def recurrent(outputs=13, **options):
    def forward(self, tokens):
        return self.out(self.rnn(self.embed(tokens))[0])

    rnn = nn.GRU(8, 8, **{"batch_first": True} | options)
    out = nn.Linear(8 * (1 + rnn.bidirectional), outputs)
    return module(forward, embed=nn.Embedding(13, 8), rnn=rnn, out=out)


def token_loss(**options):
    return lambda scores, y: F.cross_entropy(
        scores.reshape(y.numel(), -1), y.reshape(-1), **options
    )


def next_tokens(tokens, steps=5):
    return drawn(tokens[:, :-1], tokens[:, 1:], steps)


@cases.twins("padding-in-loss", "the 0 that pads")
def the_wrong_ignore_index_with_time_first(bug):
    batches = ((x.T, y.T) for x, y in next_tokens(PADDED))
    loss_fn = token_loss(ignore_index=1 if bug else 0, label_smoothing=0.1)
    train(recurrent(batch_first=False), batches, loss_fn=loss_fn)


@cases.twins("padding-in-loss")
def tags_padded_with_a_real_tag(bug):
    tags = (PADDED % 3).masked_fill(PADDED == 0, 0 if bug else -100)
    train(recurrent(3), batched(PADDED, tags), loss_fn=lambda s, y: F.cross_entropy(s.mT, y))


@cases.sound
def padding_that_is_masked_or_weighted():
    train(recurrent(), next_tokens(PADDED), loss_fn=token_loss(weight=torch.arange(13.0).sign()))


@cases.sound
def padding_that_is_masked_by_hand():
    def loss_fn(scores, y):
        return (token_loss(reduction="none")(scores, y) * (y != 0).flatten()).mean()

    train(recurrent(), next_tokens(PADDED), loss_fn=loss_fn)


@cases.twins("future-leak", "next token")
def a_bidirectional_language_model(bug):
    train(recurrent(bidirectional=bug), next_tokens(PADDED), loss_fn=token_loss(ignore_index=0))


@cases.twins("future-leak")
def a_language_model_whose_weights_are_updated_by_hand(bug):
    model = recurrent(bidirectional=bug)
    for x, y in next_tokens(TOKENS):
        model.zero_grad()
        token_loss()(model(x), y).backward()
        for weight in model.parameters():
            weight.data.add_(weight.grad, alpha=-0.1)


@cases.twins("future-leak")
def a_mask_that_is_one_too_wide_with_the_loss_inside(bug):
    def forward(self, tokens, targets):
        hidden = self.embed(tokens)
        scores = (hidden @ hidden.mT / 8).masked_fill(self.mask == 0, float("-inf"))
        logits = self.out(hidden + F.dropout(scores.softmax(-1), 0.1, self.training) @ hidden)
        return logits, token_loss()(logits, targets)

    mask = torch.ones(10, 10).tril(int(bug))
    optimizer = sgd(
        model := module(forward, embed=nn.Embedding(13, 8), out=nn.Linear(8, 13), mask=mask)
    )
    for x, y in next_tokens(TOKENS):
        update(optimizer, model(x, targets=y)[1])


@cases.twins("future-leak")
def a_convolution_padded_on_both_sides_and_shifted_at_the_loss(bug):
    def forward(self, tokens):
        return self.convolution(F.pad(self.embed(tokens).mT, (1, 1) if bug else (2, 0)))

    model = module(forward, embed=nn.Embedding(13, 8), convolution=nn.Conv1d(8, 13, 3))
    train(
        model, batched(TOKENS, TOKENS), loss_fn=lambda s, y: F.cross_entropy(s[..., :-1], y[:, 1:])
    )


@cases.twins("future-leak")
def a_decoder_with_no_mask(bug):
    def forward(self, source, target):
        mask = None if bug else nn.Transformer.generate_square_subsequent_mask(len(target))
        return self.out(self.core(self.embed(source), self.embed(target), tgt_mask=mask))

    core = nn.Transformer(8, 2, 1, 1, 8)
    optimizer = sgd(
        model := module(forward, embed=nn.Embedding(13, 8), core=core, out=nn.Linear(8, 13))
    )
    for x, y in drawn(TOKENS.flip(1), TOKENS, 4):
        update(optimizer, token_loss()(model(x.T, y.T[:-1]), y.T[1:]))


@cases.sound
def a_copying_task_whose_source_is_read_in_full():
    def forward(self, source, target):
        context = self.embed(source).mean(1, keepdim=True)
        return self.out(self.rnn(self.embed(target) + context)[0])

    optimizer = sgd(model := module(forward, **dict(recurrent().named_children())))
    for x, _ in drawn(TOKENS, TOKENS, 5):
        update(optimizer, token_loss()(model(x, x[:, :-1]), x[:, 1:]))


def over_time(layer, pick=lambda states: states[:, -1]):
    def forward(self, x):
        states = self.layer(x)
        return self.out(pick(states[0] if isinstance(states, tuple) else states))

    return module(forward, layer=layer, out=nn.Linear(4, 4))


@cases.twins("batch-mixed", "MultiheadAttention runs along the batch")
def attention_with_time_first_and_no_loader(bug):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=not bug)
    train(over_time(layer), drawn(SEQUENCES, Y, 5))


@cases.twins("batch-mixed", "permute()")
def a_view_for_a_permute(bug):
    def forward(self, x):
        x = x.view(4, len(x), 4) if bug else x.permute(1, 0, 2)
        return self.out(self.rnn(x)[1][0])

    train(module(forward, rnn=nn.GRU(4, 6), out=nn.Linear(6, 4)), drawn(SEQUENCES, Y, 5))


@cases.twins("batch-mixed")
def pooling_weights_over_the_batch(bug):
    model = over_time(
        nn.Linear(4, 4), lambda s: (s * s.sum(2, True).softmax(0 if bug else 1)).sum(1)
    )
    train(nn.Sequential(nn.BatchNorm1d(4), model), batched(SEQUENCES, Y))


@cases.twins("batch-mixed")
def a_softmax_over_the_batch_with_no_loader(bug):
    model = mlp().append(nn.Softmax(0 if bug else 1))
    train(model, drawn(X, Y, 5), loss_fn=lambda p, y: -p[range(16), y].log().mean())


@cases.sound
def rows_that_are_one_set():
    def forward(self, items):
        return self.out(self.attention(*[items[None]] * 3)[0][0])

    attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
    train(module(forward, attention=attention, out=mlp()))


@cases.sound
def rows_that_are_one_set_with_no_loader():
    train(module(lambda self, x: self.out((x @ x.T).softmax(1) @ x), out=mlp()), drawn(X, Y, 5))


@cases.sound
def rows_that_are_one_sequence():
    train(over_time(nn.LSTM(WIDTH, 4), torch.tanh), batched(X, Y, shuffle=False))


@cases.sound
def a_model_that_samples():
    train(module(lambda self, x: self.net(x + torch.randn_like(x)), net=mlp()))


def evaluated_now_and_then(model, look, x=X):
    optimizer = sgd(model)
    for _ in range(2):
        train(model.train(), drawn(x, Y, 60), optimizer)
        look(model)


@cases.twins("evaluating-in-train-mode", "dropout")
def a_recurrent_networks_own_dropout(bug):
    model = over_time(nn.LSTM(4, 4, 2, batch_first=True, dropout=0.5))
    train(model, batched(SEQUENCES, Y))
    accuracy(model.train(bug), batched(HELD_OUT[0].view(-1, 4, 4), HELD_OUT[1]))


@cases.twins("evaluating-in-train-mode", "after step 60")
def between_close_looks_with_no_loader_and_no_loss(bug):
    evaluated_now_and_then(mlp(nn.Dropout()), lambda model: accuracy(model.train(bug), [HELD_OUT]))


@cases.twins("evaluating-in-train-mode", "batch normalization")
def with_neither_eval_nor_no_grad(bug):
    model = train(mlp(nn.BatchNorm1d(12))).train(bug)
    sum((model(x).argmax(1) == y).sum() for x, y in batched(*HELD_OUT))


@cases.twins("evaluating-in-train-mode", "no part of it")
def a_dropout_that_is_built_in_forward(bug):
    def forward(self, x):
        return self.net((nn.Dropout() if bug else self.dropout)(x))

    evaluate(train(module(forward, net=mlp(), dropout=nn.Dropout())).eval(), batched(*HELD_OUT))


@cases.sound
def pseudo_labels_at_each_step():
    optimizer = sgd(model := mlp(nn.Dropout(0.1)))
    for step, (x, y) in enumerate(drawn(X, Y, 200)):
        if step > 20:
            with torch.no_grad():
                model(next(drawn(*HELD_OUT, 1))[0])
        update(optimizer, F.cross_entropy(model(x), y))


@cases.sound
def statistics_renewed_and_dropout_sampled_by_passes():
    model, held_out = train(mlp(nn.BatchNorm1d(12))), batched(*HELD_OUT, shuffle=False)
    accuracy(model, held_out)
    accuracy(model.eval(), held_out)
    model = train(module(lambda self, x: self.net(F.dropout(x, 0.2)), net=mlp())).eval()
    [accuracy(model, held_out) for _ in range(5)]


@cases.twins("future-leak")
def layers_named_like_things_of_the_script(bug):
    def forward(self, tokens):
        return self.cases(self.GENERATOR(self.input(tokens))[0])

    net = recurrent(bidirectional=bug)
    model = module(forward, input=net.embed, GENERATOR=net.rnn, cases=net.out)
    train(model, next_tokens(TOKENS), loss_fn=token_loss())


@cases.twins("future-leak")
def a_model_that_shifts_its_tokens_and_gives_only_its_loss(bug):
    def forward(self, tokens):
        return {"loss": F.cross_entropy(self.net(tokens[:, :-1]).mT, tokens[:, 1:])}

    optimizer = sgd(model := module(forward, net=recurrent(bidirectional=bug)))
    for x, _ in drawn(TOKENS, TOKENS, 5):
        update(optimizer, model(tokens=x)["loss"])


@cases.sound
def a_model_that_gives_only_its_contrastive_loss():
    def forward(self, x):
        scores = self.net(x) @ self.net(torch.cat([x, -x])).T
        return F.cross_entropy(scores, torch.arange(len(x)))

    optimizer = sgd(model := module(forward, net=mlp()))
    for x, _ in batched(X, Y):
        update(optimizer, model(x))


@cases.twins("batch-mixed", "permute()")
def flat_rows_viewed_as_sequences_with_no_loader(bug):
    def forward(self, x):
        x = x.view(4, -1, 4) if bug else x.view(-1, 4, 4).transpose(0, 1)
        return self.out(self.rnn(x)[1][0])

    train(module(forward, rnn=nn.GRU(4, 6), out=nn.Linear(6, 4)), drawn(X, Y, 5))


@cases.sound
def images_that_are_one_set_in_an_encoder_layer():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True)
    model = module(lambda self, x: self.out(self.net(x.flatten(1)[None])[0]), net=layer, out=mlp())
    train(model, drawn(SEQUENCES, Y, 5))


@cases.sound
def a_contrastive_loss_along_both_axes():
    def loss_fn(z, y):
        return sum(F.nll_loss((z @ z.T).log_softmax(d), torch.arange(len(z))) for d in (0, 1))

    train(mlp(), drawn(X, Y, 3), loss_fn=loss_fn)


@cases.sound
def a_label_that_holds_from_some_point_on():
    phases = (torch.arange(11) >= LENGTHS).long() + (torch.arange(11) >= 2)
    train(recurrent(3), drawn(TOKENS, phases, 5), loss_fn=token_loss())


@cases.twins("wrong-loss-input", "ReLU")
def a_relu_and_a_dropout_after_the_last_layer(bug):
    train(nn.Sequential(mlp(), nn.ReLU() if bug else nn.Identity(), nn.Dropout(0.1)))


@cases.twins("padding-in-loss")
def a_decoder_with_a_loss_for_each_step_in_time(bug):
    optimizer = sgd(model := nn.Sequential(nn.Embedding(13, 8), nn.Linear(8, 13)))
    loss_fn = nn.CrossEntropyLoss(ignore_index=-100 if bug else 0)
    for batch in PADDED.split(24):
        update(optimizer, sum(loss_fn(model(batch[:, t]), batch[:, t + 1]) for t in range(7)))


@cases.twins("training-in-eval-mode")
def a_pretrained_model_in_eval_mode(bug):
    model = mlp(nn.Dropout(0.1))
    model.load_state_dict(mlp(nn.Dropout(0.1)).state_dict())
    train(model.train(bug), optimizer=(optimizer := sgd(model)))
    train(model.eval(), optimizer=optimizer)


@cases.twins("training-in-eval-mode")
def statistics_from_before_the_run_are_frozen(bug):
    model = mlp(nn.BatchNorm1d(12))
    model[1].running_mean.fill_(0 if bug else 0.1)
    train(model.eval())


@cases.sound
def a_policy_in_eval_mode():
    optimizer = sgd(model := mlp(nn.Dropout(0.1)).eval())
    for x, y in drawn(X, Y, 8):
        action = (policy := torch.distributions.Categorical(logits=model(x))).sample()
        update(optimizer, -(policy.log_prob(action) * (action == y)).mean())


@cases.twins("parameter-not-optimized")
def only_the_head_is_given_to_the_optimizer(bug):
    model = mlp()
    model[0].requires_grad_(not bug)
    train(model, optimizer=(optimizer := sgd(model[2])))
    train(model.requires_grad_(), drawn(X, Y, 45), optimizer)  # What thaws has no optimizer.


@cases.sound
def a_boundary_point_that_needs_its_gradient():
    optimizer = sgd(model := nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)))
    inner, boundary = torch.rand(9, 1, requires_grad=True), torch.zeros(1, 1, requires_grad=True)
    for _ in range(40):
        update(optimizer, model(inner).square().mean() + (model(boundary) - 1).square().mean())


@cases.twins("evaluating-in-train-mode", "dropout")
def a_loop_that_calls_forward_itself(bug):
    model = mlp(nn.Dropout(0.2))
    train(model.forward, optimizer=sgd(model))
    accuracy(model.train(bug).forward, batched(*HELD_OUT))


@cases.twins("padding-in-loss")
def a_token_loss_that_is_averaged_by_hand(bug):
    def loss_fn(scores, y):
        losses = F.cross_entropy(scores.mT, y, reduction="none")
        return losses.mean() if bug else (losses * (y != 0)).sum() / (y != 0).sum()

    model = nn.Sequential(nn.Embedding(13, 8), nn.Linear(8, 13))
    train(model, batched(PADDED[:, :-1], PADDED[:, 1:]), loss_fn=loss_fn)


@cases.twins("batch-mixed", "softmax")
def tokens_pooled_over_the_batch_with_no_loader(bug):
    def forward(self, tokens):
        hidden = self.embed(tokens)
        return self.head((hidden.softmax(0 if bug else 1) * hidden).sum(1))

    model = module(forward, embed=nn.Embedding(13, WIDTH), head=mlp())
    train(model, drawn(TOKENS, TOKENS[:, 0] % 4, 6))


@cases.sound
def the_sentences_of_one_document_at_a_time():
    def forward(self, tokens):
        return self.head((hidden := self.embed(tokens)) + hidden.mean(0))

    documents = TOKENS[:40].split([5, 9, 7, 6, 8, 5])
    model = module(forward, embed=nn.EmbeddingBag(13, WIDTH), head=mlp())
    train(model, [(each, each[:, 0] % 4) for each in documents])


@cases.twins("training-in-eval-mode")
def a_second_phase_in_eval_mode(bug):
    model = train(mlp(nn.Dropout(0.1))).eval()
    if bug:  # Then the mode is left over from the evaluation.
        evaluate(model, batched(*HELD_OUT))
    train(model)


test_loops = cases.test()
