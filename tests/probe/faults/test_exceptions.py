"""In-place errors, failed allocations, other crashes, and errors that something swallows."""

import contextlib
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader

from support.watching import classification, fit, loader_of, network


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Sigmoid()

    def forward(self, x):
        out = self.gate(x)
        out += x
        return out


def test_an_activation_written_in_place(watch):
    fault = watch(
        lambda: fit(nn.Sequential(network(), Residual()), loader_of(*classification())), raises=RuntimeError
    ).fault
    assert (fault.rule, fault.source, fault.module) == ("inplace-modification", "out += x", "1")
    assert "the result of sigmoid (1.gate" in fault.summary
    assert "x = x + y" in fault.fix


def test_a_slice_assigned_in_the_loss_code(watch):
    def loss_of(output, labels):
        probabilities = output.softmax(1)
        probabilities[:, 0] = 0.5
        return F.nll_loss(probabilities.log(), labels)

    fault = watch(lambda: fit(network(), loader_of(*classification()), loss_of), raises=RuntimeError).fault
    assert fault.source == "probabilities[:, 0] = 0.5"


def test_a_metric_that_rounds_the_output_after_the_loss(watch):
    def loss_of(output, labels):
        probabilities = output.sigmoid()
        loss, rounded = F.cross_entropy(probabilities * 3, labels), probabilities.detach()
        rounded[rounded > 0.5] = 1
        return loss

    fault = watch(lambda: fit(network(), loader_of(*classification()), loss_of), raises=RuntimeError).fault
    assert fault.source == "rounded[rounded > 0.5] = 1"


def test_a_buffer_of_states_is_to_be_cloned_where_it_is_read(watch):
    def loss_of(output, _):
        states = torch.zeros(8, 2, 4)
        states[:, 1] = states[:, 0] * output
        return states.sum()

    fault = watch(lambda: fit(network(), loader_of(*classification()), loss_of), raises=RuntimeError).fault
    assert fault.fix.startswith("clone it where it is read")


def test_the_maker_of_a_changed_tensor_may_return_several(watch):
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(inplace=True))
    fault = watch(lambda: fit(model, loader_of(*classification())), raises=RuntimeError).fault
    assert fault.summary.startswith("the result of batch_norm")


def test_weights_that_are_clamped_before_the_backward_pass(watch):
    model = network()

    def loss_of(output, labels):
        with torch.no_grad():
            model[2].weight.clamp_(-1, 1)
        return F.cross_entropy(output, labels)

    fault = watch(lambda: fit(model, loader_of(*classification()), loss_of), raises=RuntimeError).fault
    assert fault.fix.startswith("move this line")


def test_a_weight_updated_between_two_backward_passes(watch):
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.left, self.right = nn.Linear(6, 6), nn.Linear(6, 4), nn.Linear(6, 4)

        def forward(self, x):
            return self.left(self.body(x)), self.left(self.body(x) * 2)

    def train():
        model = Twins()
        optimizer = torch.optim.SGD(model.left.parameters(), 0.1)
        for x, y in loader_of(*classification()):
            for output in model(x):
                F.cross_entropy(output, y).backward()
                optimizer.step()

    watched = watch(train, raises=RuntimeError)
    assert watched.fault.source == "optimizer.step()"
    assert watched.fault.summary.startswith("left.weight was updated")
    assert "left was called twice" in watched.text
    assert "right is never called" in watched.fault.fix


@pytest.mark.parametrize("batches", [loader_of, lambda x, y: zip(x.split(8), y.split(8), strict=True)])
def test_a_hidden_state_that_is_not_detached(watch, batches):
    def train():
        cell, hidden = nn.GRUCell(6, 5), torch.zeros(8, 5)
        optimizer = torch.optim.SGD(cell.parameters(), 0.1)
        for x, _ in batches(*classification()):
            hidden = cell(x, hidden)
            optimizer.zero_grad()
            hidden.square().mean().backward(retain_graph=True)
            optimizer.step()

    fault = watch(train, raises=RuntimeError).fault
    assert "weight_hh" in fault.summary
    assert "hidden.detach()" in fault.fix
    # The earlier step's graph is in no snapshot.
    assert not fault.replayable


@pytest.mark.parametrize("batches", [loader_of, lambda x, y: zip(x.split(8), y.split(8), strict=True)])
def test_a_hidden_state_that_the_model_keeps_in_an_attribute(watch, batches):
    class Stateful(nn.GRUCell):
        hidden = None

        def forward(self, x):
            self.hidden = super().forward(x, self.hidden)
            return 2 * self.hidden

    def train():
        optimizer = torch.optim.SGD((cell := Stateful(6, 5)).parameters(), 0.1)
        for x, _ in batches(*classification()):
            optimizer.zero_grad()
            cell(x).square().mean().backward(retain_graph=True)
            optimizer.step()

    fault = watch(train, raises=RuntimeError).fault
    assert "hidden.detach()" in fault.fix and not fault.replayable


def test_out_of_memory_compares_the_batch_with_the_usual(watch):
    def train():
        items = [(torch.rand(1, 6).expand(n, 6), torch.zeros(())) for n in [10, 20, 30, 40, 30, 30_000]]
        loss_of = lambda out, _: out.mean() + torch.zeros(len(out[0]), len(out[0]), len(out[0]), len(out[0])).mean()  # noqa: E731
        fit(network(), torch.utils.data.DataLoader(items), loss_of)

    watched = watch(train, raises=RuntimeError)
    assert (watched.fault.rule, watched.fault.step) == ("out-of-memory", 6)
    assert "3,240 PB" in watched.fault.summary
    assert "field 0 has shape [1, 30000, 6]; the largest before was [1, 40, 6]" in watched.fault.evidence


def test_a_crash_has_its_line_module_and_note(watch):
    watched = watch(
        lambda: fit(nn.Sequential(network(), nn.BatchNorm1d(4)), loader_of(*classification(17))), raises=ValueError
    )
    fault = watched.fault
    assert (fault.rule, fault.module, fault.step, fault.source) == ("crash", "1", 3, "loss = loss_of(model(x), y)")
    assert fault.context[fault.line - fault.context_start].strip() == fault.source
    assert "drop_last=True" in fault.fix
    assert watched.run.status == "failed"
    if sys.version_info >= (3, 11):
        assert watched.error.__notes__ == [watched.text]


def test_an_error_in_the_first_batch_of_validation_is_not_put_down_to_training(watch):
    def script():
        model = fit(network(), loader_of(*classification(24))).eval()
        with torch.no_grad():
            for x, _ in loader_of(*classification(8)):
                model(x[:, :3])

    fault = watch(script, raises=RuntimeError).fault
    assert (fault.phase, fault.epoch, fault.step) == ("eval", 1, 3)


def test_an_error_under_a_models_own_no_grad_is_one_of_training(watch):
    class Frozen(nn.Linear):
        def forward(self, ids):
            with torch.no_grad():
                x = F.embedding(ids, torch.ones(3, 6))
            return super().forward(x)

    batches = [(torch.tensor([number]), torch.tensor([0])) for number in range(4)]
    fault = watch(lambda: fit(Frozen(6, 2), batches), raises=IndexError).fault
    assert (fault.phase, fault.step) == ("train", 4)


def test_an_error_in_plain_python_is_a_crash_with_the_batch(watch):
    fault = watch(
        lambda: fit(network(), loader_of(*classification()), lambda out, y: {}["loss"]), raises=KeyError
    ).fault
    assert (fault.rule, fault.summary, fault.step) == ("crash", "KeyError: 'loss'", 1)
    assert fault.snapshot


def asserting(out, given):
    assert (given > 0).all(), "a size must be positive"
    return out


def raising(out, given):
    if (given <= 0).any():
        raise ValueError("a size must be positive")
    return out


class Checked(nn.Module):
    def forward(self, out, given):
        return raising(out, given)


REFUSALS = {
    "assert": asserting,
    "raise": raising,
    "in a module": Checked(),
    "pack": lambda out, given: pack_padded_sequence(out, given, batch_first=True, enforce_sorted=False).data,
    "repeat": lambda out, given: out.repeat_interleave(given - 1, dim=0),
    "scale": lambda out, given: torch.distributions.Normal(out, given[:, None] * 1.0).mean,
    "support": lambda out, given: torch.distributions.LogNormal(out, 1).log_prob(given[:, None] * 1.0),
    "cholesky": lambda out, given: out * torch.linalg.cholesky(given[:, None, None] * 1.0)[:, 0],
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_the_sample_behind_any_error_is_named(watch, refusal):
    def train():
        sizes = torch.randint(1, 5, (96,))
        sizes[43] = 0
        fit(network(), loader_of(torch.randn(96, 6), sizes), lambda out, given: REFUSALS[refusal](out, given).mean())

    fault = watch(train, raises=Exception).fault
    assert (fault.rule, fault.step, fault.samples) == ("crash", 6, [43])
    assert not fault.summary.endswith(":")


def test_no_sample_is_named_for_an_error_that_none_causes_alone(watch):
    def train():
        lengths = torch.tensor([4, 4, 3, 1, 2, 1, 1, 1])
        fit(network(), loader_of(torch.randn(8, 6), lengths), lambda out, n: pack_padded_sequence(out, n, True).data)

    fault = watch(train, raises=RuntimeError).fault
    assert ("sorted" in fault.summary, fault.samples) == (True, [])


def test_no_sample_is_named_for_wrong_offsets_into_joined_samples(watch):
    def joined(indices):
        return torch.zeros(20, dtype=torch.long), torch.tensor([0, 2, 4, 6, 8, 10, 12, 99])

    def train():
        bags = nn.EmbeddingBag(3, 4)
        for tokens, offsets in torch.utils.data.DataLoader(range(8), 8, collate_fn=joined):
            bags(tokens, offsets).sum().backward()

    fault = watch(train, raises=RuntimeError).fault
    assert ("offsets" in fault.summary, fault.samples) == (True, [])


def test_a_swallowed_error_is_reported_if_training_never_resumes(watch):
    def train():
        model, (features, labels) = network(), classification()
        labels[50] = 4
        with contextlib.suppress(IndexError):
            fit(model, loader_of(features, labels))
        with torch.no_grad():
            model.eval()(features)

    fault = watch(train).fault
    assert (fault.rule, fault.step, fault.samples) == ("index-out-of-range", 7, [50])


def test_a_loop_in_which_every_batch_fails_and_is_caught(watch):
    def train():
        model = network(classes=2)
        for batch in loader_of(torch.rand(32, 6), torch.arange(32) % 4):
            with contextlib.suppress(IndexError):
                fit(model, [batch])

    assert watch(train).fault.rule == "index-out-of-range"


def test_an_error_raised_from_another_is_traced_to_the_first(watch):
    def train():
        try:
            fit(network(classes=2), loader_of(torch.rand(32, 6), torch.arange(32) % 4))
        except IndexError as error:
            raise LookupError("the trial failed") from error

    assert watch(train, raises=LookupError).fault.rule == "index-out-of-range"


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, "interrupted"), (SystemExit, "finished")])
def test_leaving_on_purpose_is_no_crash(watch, error, status):
    def leave(output, labels):
        raise error

    watched = watch(lambda: fit(network(), loader_of(*classification()), leave), raises=error)
    assert (watched.incidents, watched.run.status) == ([], status)


def with_a_frozen_encoder(count, bad):
    class Head(nn.Linear):
        def forward(self, x, y):
            return F.cross_entropy(super().forward(x), y)

    encoder, head, (features, labels) = nn.Linear(6, 6).eval(), Head(6, 4), classification(count)
    labels[bad] = 4
    for x, y in loader_of(features, labels):
        with torch.no_grad():
            encoded = encoder(x)
        head(encoded, y).backward()


@pytest.mark.parametrize(("bad", "step"), [(3, 1), (29, 4)])
def test_a_step_that_fails_after_a_frozen_encoder_is_a_training_step(watch, bad, step):
    fault = watch(lambda: with_a_frozen_encoder(64, bad), raises=IndexError).fault
    assert (fault.phase, fault.step, fault.samples) == ("train", step, [bad])


def padding_to_the_longest_input(rows):
    width = max(len(x) for x, _ in rows)
    tags = torch.tensor([[*tags, *[0] * (width - len(tags))] for _, tags in rows])
    return torch.stack([x.mean(0) for x, _ in rows]), tags[:, 0]


def test_the_sample_on_which_a_collate_function_fails_is_named(watch):
    rows = [(torch.rand(2 + n % 3, 6), [1] * (9 if n == 29 else 2 + n % 3)) for n in range(40)]
    loader = torch.utils.data.DataLoader(rows, 8, collate_fn=padding_to_the_longest_input)
    assert watch(lambda: fit(network(), loader), raises=ValueError).fault.samples == [29]


def test_no_sample_is_named_where_a_collate_function_forgets_to_pad(watch):
    rows = [torch.rand(2 + n % 3, 6) for n in range(40)]
    loader = torch.utils.data.DataLoader(rows, 8, collate_fn=lambda rows: (torch.stack(rows), None))
    assert watch(lambda: fit(network(), loader), raises=RuntimeError).fault.samples == []


def test_a_nan_in_the_batch_is_suspected_of_an_error_that_does_not_mention_it(watch):
    def solve(out, labels):
        if not sum(out.flatten().tolist()) < 1e9:
            raise ArithmeticError("underflow in dt")
        return F.cross_entropy(out, labels)

    features, labels = classification()
    features[29, 1] = torch.nan
    fault = watch(lambda: fit(network(), loader_of(features, labels), solve), raises=ArithmeticError).fault
    assert (fault.samples, fault.suspects[0]) == ([], 29)
    assert "batch field 0 holds NaN or Inf, which may have caused this error" in fault.evidence


def test_no_replay_is_offered_for_an_error_between_an_agents_calls(watch):
    def train():
        model = fit(network(), [classification(8)] * 3)
        with torch.no_grad():
            model(torch.rand(1, 6))
        raise LookupError("the buffer is malformed")

    assert not watch(train, raises=LookupError).fault.replayable


def test_the_memory_that_dropout_draws_into_is_not_blamed(watch):
    def counts_of(out, counts):
        return -torch.distributions.Poisson(out[:, 0].exp()).log_prob(counts).mean()

    counts = torch.ones(96)
    counts[29] = -1
    # It fills new memory with NaN.
    torch.use_deterministic_algorithms(True)
    try:
        model, loader = nn.Sequential(nn.Dropout(), network()), loader_of(torch.rand(96, 6), counts)
        fault = watch(lambda: fit(model, loader, counts_of), raises=ValueError).fault
    finally:
        torch.use_deterministic_algorithms(False)
    assert (fault.rule, fault.samples) == ("crash", [29])


def test_the_infinities_that_a_kernel_keeps_for_its_backward_pass_are_not_blamed(watch):
    def loss_of(out, counts):
        scores, labels = out.log_softmax(1).expand(5, -1, -1), torch.ones(len(out), 1, dtype=torch.long)
        rates = F.ctc_loss(scores, labels, [5] * len(out), [1] * len(out), reduction="none")
        return -torch.distributions.Poisson(rates).log_prob(counts * (rates > 0)).mean()

    counts = torch.ones(96)
    counts[29] = -1
    fault = watch(lambda: fit(network(), loader_of(torch.rand(96, 6), counts), loss_of), raises=ValueError).fault
    assert (fault.rule, fault.samples) == ("crash", [29])


def test_no_replay_is_offered_for_a_graph_that_is_carried_from_step_to_step(watch):
    def loss_of(scores, labels):
        carried[0] = (carried[0] + scores).tanh()
        return F.cross_entropy(carried[0], labels)

    carried = [0]
    fault = watch(lambda: fit(network(), loader_of(*classification()), loss_of), raises=RuntimeError).fault
    assert ("a second time" in fault.summary, fault.replayable) == (True, False)


def test_an_optimizer_state_that_was_saved_for_another_head_is_named(watch):
    def train():
        old = torch.optim.Adam((first := network(classes=4)).parameters())
        fit(first, loader_of(*classification(16)), optimizer=old)
        new = torch.optim.Adam((second := network(classes=6)).parameters())
        new.load_state_dict(old.state_dict())
        fit(second, loader_of(*classification(16)), optimizer=new)

    assert "has shape [6, 16], but the optimizer's state for it has [4, 16]" in watch(train, raises=RuntimeError).text


def test_a_matching_that_refuses_a_nan_cost_leads_to_the_op(watch):
    def loss_of(output, widths):
        if not np.isfinite((cost := (output[:, 0] - widths.log()).abs()).detach().numpy()).all():
            raise ValueError("matrix contains invalid numeric entries")
        return cost.mean()

    widths = torch.ones(32)
    widths[21] = -1
    fault = watch(lambda: fit(network(), loader_of(torch.randn(32, 6), widths), loss_of), raises=ValueError).fault
    assert (fault.rule, fault.op, fault.samples) == ("nonfinite-forward", "log", [21])


@pytest.mark.parametrize("fails", ["in the loop", "after a break"])
def test_an_assert_that_comes_before_any_op_has_its_batch(watch, fails):
    samples = [(torch.ones(7 if number == 9 else 6), 0) for number in range(16)]

    def train():
        model = network()
        for x, y in DataLoader(samples, 1):
            if fails == "after a break" and x.shape[1] != 6:
                break
            assert x.shape[1] == 6
            fit(model, [(x, y)])
        raise AssertionError

    watched = watch(train, raises=AssertionError)
    assert (watched.fault.samples, watched.fault.suspects) == ([], [9] if fails == "in the loop" else [])
    assert ("has shape (7,), where other samples have (6,)" in watched.text) == (fails == "in the loop")


@pytest.mark.parametrize("doubt", ["two loaders", "batches passed over"])
def test_such_an_assert_is_tied_to_no_batch_where_it_may_be_one_of_several(watch, doubt):
    odd = [(torch.ones(7 if number in (0, 9) else 6), 0) for number in range(16)]

    def train():
        model, others = network(), DataLoader(odd[::-1], 1) if doubt == "two loaders" else range(16)
        for number, ((x, y), _) in enumerate(zip(DataLoader(odd, 1), others, strict=True)):
            if number >= 1:
                assert x.shape[1] == 6 and doubt == "two loaders" and number != 6
                fit(model, [(x, y)])

    fault = watch(train, raises=AssertionError).fault
    assert (fault.samples, fault.suspects) == ([], [])


def test_an_error_in_the_first_batch_of_a_validation_with_gradients_on_is_in_evaluation(watch):
    def train():
        model = fit(nn.Sequential(nn.Embedding(5, 6), network()), loader_of(torch.arange(24) % 5, torch.arange(24) % 4))
        for (ids,) in loader_of(torch.arange(8) % 6):
            model.eval()(ids)

    fault = watch(train, raises=IndexError).fault
    assert (fault.phase, fault.step, fault.samples) == ("eval", 3, [5])


@pytest.mark.parametrize("as_keras_does", [False, True])
def test_a_bad_index_whose_error_is_put_in_other_words_keeps_its_explanation(watch, as_keras_does):
    class Explaining(nn.Embedding):
        def forward(self, ids):
            try:
                return super().forward(ids)
            except IndexError as error:
                if as_keras_does:
                    raise ValueError(f"Exception encountered when calling a layer.\n\n{error}") from None
                raise ValueError("please check the ids") from error

    batches = loader_of(torch.arange(24) // 23 * 9, torch.arange(24) % 4)
    fault = watch(lambda: fit(Explaining(5, 4), batches), raises=ValueError).fault
    assert (fault.rule, fault.samples) == ("index-out-of-range", [23])


def test_an_empty_sequence_that_a_model_refuses_is_named(watch):
    class Strict(nn.Embedding):
        def forward(self, given):
            ids, mask = given
            if not mask[:, 0].all():
                raise ValueError("the first position is padding")
            return super().forward(ids).transpose(1, 2)

    def collate(rows):
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return (ids, ids != 0), ids % 4

    rows = [torch.randint(1, 5, (0 if index == 13 else 2 + index % 3,)) for index in range(24)]
    watched = watch(lambda: fit(Strict(5, 4), DataLoader(rows, 8, collate_fn=collate)), raises=ValueError)
    assert watched.fault.samples == [13]


@pytest.mark.parametrize(("label", "advice"), [(-100, "masked_fill(~keep"), (4, "transitions needs 5 entries")])
def test_a_parameter_that_is_indexed_gets_no_advice_about_embeddings(watch, label, advice):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.transitions = nn.Parameter(torch.rand(4, 4))

        def forward(self, tags):
            return self.transitions[tags]

    tags = torch.arange(24) % 4
    tags[13] = label
    assert advice in watch(lambda: fit(Tagger(), loader_of(tags, tags * 0)), raises=IndexError).fault.fix


def test_an_id_from_a_list_is_not_taken_for_the_freed_tensor_whose_place_it_has(watch):
    class Prompted(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.table = network(), nn.Embedding(5, 4)

        def forward(self, x):
            scores = [self.body(x).detach() for _ in range(256)]
            del scores
            return self.table(torch.cat([torch.tensor([9]) for _ in range(256)]))

    assert "needs 10" in watch(lambda: fit(Prompted(), loader_of(*classification())), raises=IndexError).text


@pytest.mark.parametrize("side", ["left", "right"])
def test_positions_that_begin_after_the_paddings_id_leave_less_room(watch, side):
    class Offset(nn.Embedding):
        def forward(self, ids):
            return super().forward((ids != 1).cumsum(1) * (ids != 1) + 1).mean(1)

    ids = torch.ones(8, 16, dtype=torch.long)
    ids[:, :3], ids[5, :14] = 7, 7
    batches = loader_of(ids.flip(1) if side == "left" else ids, torch.arange(8) % 4)
    watched = watch(lambda: fit(Offset(12, 4), batches), raises=IndexError)
    assert "needs 14 positions" in watched.text and "tokens[:, :10]" in watched.fault.fix


@pytest.mark.parametrize(("classes", "label", "advice"), [(4, 254, "mark them with -100"), (2000, 2000, "tokenizer")])
def test_a_bad_label_among_ignored_ones_gets_no_advice_that_would_spoil_the_rest(watch, classes, label, advice):
    labels = torch.tensor([1, -100, 2, label, 3, -100, 1, 2])
    fix = watch(lambda: fit(network(classes), loader_of(torch.rand(8, 6), labels)), raises=IndexError).fault.fix
    assert advice in fix and "ignore_index" not in fix and "- 1" not in fix


def test_gradients_that_an_evaluation_has_left_switched_off(watch):
    def train():
        model = fit(network(), batches := loader_of(*classification()))
        with torch.enable_grad():
            torch.set_grad_enabled(False)
            fit(model, batches)

    watched = watch(train, raises=RuntimeError)
    assert "set_grad_enabled(False)" in watched.fault.fix
    assert "stepwatch replay" not in watched.text


def test_no_replay_is_offered_for_an_error_that_the_length_of_a_loop_causes(watch):
    def train():
        cell = nn.GRUCell(2, 3)
        for length in (3, 4, 6):
            outputs, hidden = torch.zeros(5, 3), None
            for position in range(length):
                outputs[position] = hidden = cell(torch.ones(2), hidden)
            outputs.sum().backward()

    assert watch(train, raises=IndexError).fault.replayable is False


class GivesUp(nn.Module):
    def forward(self, scores, labels):
        loss = F.cross_entropy(scores, labels)
        return loss if loss.isfinite() and labels.any() else torch.tensor(0.0)


def test_the_sample_for_which_a_loss_is_replaced_by_a_constant(watch):
    x, y = classification()
    x[29, 0] = torch.nan
    fault = watch(lambda: fit(network(), loader_of(x, y), GivesUp()), raises=RuntimeError).fault
    assert fault.samples == [29] and "repair" in fault.fix


def test_a_loss_that_is_a_constant_for_one_whole_batch_is_not_put_down_to_a_detach(watch):
    x, y = classification()
    y[24:32] = 0
    fault = watch(lambda: fit(network(), loader_of(x, y), GivesUp()), raises=RuntimeError).fault
    assert (fault.step, fault.samples) == (4, []) and "keep the graph" in fault.fix


def test_an_error_in_a_custom_function_that_comes_before_any_model(watch):
    class Solve(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            assert x.abs().max() < 1e9, "underflow in dt"
            context.x = x
            return x @ weight

        @staticmethod
        def backward(context, gradient):
            return None, context.x.T @ gradient

    def train():
        weight, (x, y) = torch.zeros(6, 4, requires_grad=True), classification()
        x[29, 0] = torch.nan
        for inputs, labels in loader_of(x, y):
            F.cross_entropy(Solve.apply(inputs, weight), labels).backward()
            weight.grad = None

    fault = watch(train, raises=AssertionError).fault
    assert (fault.step, fault.samples) == (4, [29])
