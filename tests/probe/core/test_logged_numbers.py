"""The curves and counts that a script would put into its own log."""

import functools
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from support.watching import classification, fit, loader_of, network


def own_losses(steps, name):
    return [step.metrics[f"loss of {name}"] for step in steps if f"loss of {name}" in step.metrics]


def test_optimizers_that_take_turns_are_named_as_in_the_script(watch):
    class Agent(nn.Linear):
        def __init__(self):
            super().__init__(6, 1)
            self.optimizer, self.log = torch.optim.SGD(self.parameters(), 0.1), []

        def learn(self, parts):
            self.optimizer.zero_grad()
            losses = []
            for _ in range(parts):
                losses.append(self(torch.randn(8, 6)).square().mean())
                losses[-1].backward()
            self.log.append(sum(losses).item())

    def train():
        actor, critic = Agent(), Agent()
        for _ in range(5):
            critic.learn(parts=2)
            critic.optimizer.step()
            actor.learn(parts=1)
            actor.optimizer.step()
        return actor.log, critic.log

    watched = watch(train)
    # That they take turns shows only in the second round.
    assert own_losses(watched.steps(), "actor") == pytest.approx(watched.result[0][1:])
    assert own_losses(watched.steps(), "critic") == pytest.approx(watched.result[1][1:])


def test_a_critics_several_updates_on_one_batch_are_one_point(watch):
    logged = []

    def train():
        generator, critic = nn.Linear(2, 6), nn.Linear(6, 1)
        opt_g, opt_d = (torch.optim.SGD(model.parameters(), 0.1) for model in (generator, critic))
        for real, _ in loader_of(*classification(24)):
            for _ in range(5):
                opt_d.zero_grad()
                (loss := critic(real).square().mean()).backward()
                opt_d.step()
                logged.append(loss.item())
            opt_g.zero_grad()
            (loss := critic(generator(real[:, :2])).mean()).backward()
            opt_g.step()
            logged.append(loss.item())

    steps, logged = watch(train).steps(), torch.tensor(logged).view(3, 6)
    assert own_losses(steps, "opt_d") == pytest.approx(logged[1:, :5].mean(1).tolist())
    assert own_losses(steps, "opt_g") == pytest.approx(logged[:, 5].tolist())


def test_optimizers_that_share_a_loss_or_follow_each_other_get_no_curves(watch):
    def train():
        model, loader = network(), loader_of(*classification(24))
        both = [torch.optim.SGD(layer.parameters(), 0.1) for layer in (model[0], model[2])]
        for x, y in loader:
            F.cross_entropy(model(x), y).backward()
            for optimizer in both:
                optimizer.step()
                optimizer.zero_grad()
        fit(model, loader)

    assert [(step.update, step.metrics) for step in watch(train).steps()] == [(n, {}) for n in range(1, 7)]


class Detector(nn.Linear):
    def forward(self, images, targets):
        scores = super().forward(torch.stack([image.mean((1, 2)) for image in images]))
        return {"loss_box": scores.square().mean(), "loss_class": scores.abs().mean()}


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_a_detectors_lists_are_one_field_each_and_its_terms_are_curves(watch, size):
    samples = [(torch.rand(3, 6 + n, 9) + n, {"boxes": torch.rand(n + 5, 4) * n}) for n in range(size)]

    def train():
        model = Detector(3, 2)
        for batch in DataLoader(samples, size, collate_fn=lambda rows: tuple(zip(*rows, strict=True))):
            sum((terms := model(*batch)).values()).backward()
        return {name: term.item() for name, term in terms.items()}

    watched = watch(train)
    (step,) = watched.steps()
    assert (step.metrics, [*step.fields]) == (watched.result, ["0", "1.boxes"])
    pixels, stats = torch.cat([image.flatten() for image, _ in samples]), step.fields["0"]
    expected = (pixels.min(), pixels.max(), pixels.mean(), pixels.std(correction=0))
    assert (stats.min, stats.max, stats.mean, stats.std) == pytest.approx([*map(float, expected)], rel=1e-4)


def test_a_declared_range_holds_for_each_tensor_of_a_list(watch):
    samples = [(torch.rand(3, 6, 9), {"boxes": torch.rand(5, 4)}) for _ in range(60)]
    samples[19][1]["boxes"][0, 0] = samples[23][1]["boxes"][0, 0] = 7

    def train():
        model = Detector(3, 2)
        for batch in DataLoader(samples, 20, collate_fn=lambda rows: tuple(zip(*rows, strict=True))):
            sum(model(*batch).values()).backward()

    fault = watch(train, valid={"1.boxes": (0, 1)}).fault
    assert (fault.field, fault.samples, fault.occurrences) == ("1.19.boxes", [19], 2)


def validation_losses(watch, training_loss, validation_loss):
    """What stepwatch has recorded, and what the function returned, for two batches."""

    def train():
        model, loader, losses = network(), loader_of(*classification(16)), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for inputs, labels in loader:
            optimizer.zero_grad()
            (training_loss(model(inputs), labels) / 2).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for inputs, labels in loader_of(*classification(16)):
                loss = validation_loss(model(inputs), labels)
                losses.append(loss.mean().item())
                loss.mul_(8)
        return losses

    watched = watch(train)
    steps = [step for _, block in watched.client.all_steps(watched.run.id) for step in block if step.phase == "eval"]
    return [step.loss for step in sorted(steps, key=lambda step: step.sequence)], watched.result


def against_one_hot(function, **options):
    return lambda scores, labels: function(scores.sigmoid(), torch.eye(scores.size(1))[labels], **options)


def smoothed_with_weights(scores, labels):
    weights = torch.arange(1.0, scores.size(1) + 1)
    return F.cross_entropy(scores, labels, weights, ignore_index=int(labels[0]), label_smoothing=0.2)


ELEMENTWISE = (F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits)


@pytest.mark.parametrize("loss", [F.cross_entropy, smoothed_with_weights, *map(against_one_hot, ELEMENTWISE)])
def test_the_validation_loss_of_a_function_is_the_scripts(watch, loss):
    recorded, true = validation_losses(watch, loss, loss)
    assert len(true) == 2 and recorded == pytest.approx(true)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_summed_cross_entropy_is_put_on_the_scale_of_the_trainings_mean(watch, smoothing):
    summed = functools.partial(F.cross_entropy, reduction="sum", label_smoothing=smoothing)
    recorded, true = validation_losses(watch, F.cross_entropy, summed)
    assert [8 * loss for loss in recorded] == pytest.approx(true)


def with_a_penalty(scores, labels):
    return against_one_hot(F.mse_loss)(scores, labels) + scores.square().mean()


def twice(scores, labels):
    return against_one_hot(F.mse_loss)(scores, labels) + against_one_hot(F.mse_loss)(-scores, labels)


@pytest.mark.parametrize(
    ("training", "validation"),
    [
        (F.cross_entropy, functools.partial(F.cross_entropy, reduction="none")),
        (against_one_hot(F.mse_loss), against_one_hot(F.mse_loss, reduction="sum")),
        (against_one_hot(F.mse_loss), against_one_hot(F.huber_loss)),
        (against_one_hot(F.mse_loss), twice),
        (with_a_penalty, with_a_penalty),
    ],
)
def test_what_may_be_only_a_part_of_the_validation_loss_is_left_out(watch, training, validation):
    assert validation_losses(watch, training, validation)[0] == [None, None]


class Batches(list):
    """A batch sampler that goes round several times, and may state any length."""

    def __init__(self, batches, rounds, length):
        super().__init__(batches * rounds)
        self.length = length

    def __len__(self):
        return self.length


WHOLE = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize(
    ("sampler", "epochs"),
    [
        (lambda: itertools.cycle(WHOLE), [1, 1, 1, 2, 2, 2, 3]),
        (lambda: itertools.cycle(WHOLE[:2]), [1, 1, 2, 2, 3, 3, 4]),
        (lambda: Batches(WHOLE, 3, 3), [1, 1, 1, 2, 2, 2, 3]),
        (lambda: Batches(WHOLE, 2, 6), [1] * 6),
        (lambda: Batches(WHOLE, 1, 2), [1] * 3),
    ],
    ids=["endless", "endless without the last", "longer than it says", "oversampling", "a rough length"],
)
def test_epochs_where_one_iterator_serves_several(watch, sampler, epochs):
    loader = DataLoader(TensorDataset(*classification(10)), batch_sampler=sampler())
    steps = watch(lambda: fit(network(), itertools.islice(loader, 7))).steps()
    assert [(step.epoch, step.epochs_from) for step in steps] == [(epoch, 1) for epoch in epochs]


def test_the_loss_is_the_one_that_is_trained_on_and_not_an_attacks(watch):
    def train():
        model, losses = network(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in loader_of(*classification(24)):
            delta = torch.zeros_like(x, requires_grad=True)
            F.cross_entropy(model(x + delta), y).backward()
            optimizer.zero_grad()
            losses.append(F.cross_entropy(model(x + delta.grad.sign()), y))
            losses[-1].backward()
            optimizer.step()
        return [loss.item() for loss in losses]

    watched = watch(train)
    assert [step.loss for step in watched.steps()] == watched.result


@pytest.mark.parametrize("copy", [lambda x: x, torch.clone], ids=["as they are", "copied, as to a device"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_batch_that_waits_while_the_loop_validates_keeps_its_samples(watch, mode, copy):
    def train():
        model, held_out = network(), loader_of(*classification(16))
        for x, y in loader_of(*classification(24)):
            with mode():
                for other, _ in held_out:
                    model.eval()(copy(other))
            fit(model.train(), [(copy(x), y)])

    steps = watch(train).steps()
    assert [(step.epoch, step.samples[0]) for step in steps] == [(1, 0), (1, 8), (1, 16)]


def test_a_teacher_that_goes_first_on_a_second_loader_is_part_of_the_step(watch):
    def train():
        model, teacher = network(), network().eval()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        labelled, unlabelled = loader_of(*classification(24)), loader_of(*classification(24))
        for _ in range(2):
            for (x, y), (other, _) in zip(labelled, unlabelled, strict=True):
                with torch.no_grad():
                    guessed = teacher(other).argmax(1)
                (F.cross_entropy(model(x), y) + F.cross_entropy(model(other), guessed)).backward()
                optimizer.step()

    watched = watch(train)
    assert ([step.epoch for step in watched.steps()], watched.steps("eval")) == ([1, 1, 1, 2, 2, 2], [])


def test_an_attack_in_validation_is_evaluation(watch):
    def train():
        model, held_out = network(), loader_of(*classification(24))
        for _ in range(2):
            fit(model.train(), loader_of(*classification(16))).eval()
            for x, y in held_out:
                torch.autograd.grad(F.cross_entropy(model(moved := x.clone().requires_grad_()), y), moved)

    watched = watch(train)
    phases = [step.phase for _, steps in watched.client.all_steps(watched.run.id) for step in steps]
    assert ([step.epoch for step in watched.steps()], phases.count("eval")) == ([1, 1, 2, 2], 6)


def test_a_loss_module_may_have_any_name(watch):
    loss = torch.nn.CrossEntropyLoss()
    loss.__name__ = ["loss"]
    recorded, true = validation_losses(watch, loss, F.cross_entropy)
    assert recorded == pytest.approx(true)


def test_a_validation_loss_that_the_model_computes_itself(watch):
    class Model(nn.Linear):
        def forward(self, x, y):
            return (logits := super().forward(x)), F.cross_entropy(logits, y) + logits.square().mean()

    def train():
        model, batches = Model(6, 4), loader_of(*classification(8))
        for x, y in batches:
            model(x, y)[1].backward()
        with torch.inference_mode():
            return [model.eval()(x, y)[1].item() for x, y in loader_of(*classification(8))]

    watched = watch(train)
    assert [step.loss for step in watched.steps("eval")] == pytest.approx(watched.result)


@pytest.mark.parametrize("trains_on_both", [True, False])
def test_one_of_several_terms_is_not_given_as_the_validation_loss(watch, trains_on_both):
    first, second = nn.CrossEntropyLoss(), nn.MultiMarginLoss()

    def train():
        model = network()
        for x, y in loader_of(*classification(8)):
            (first(output := model(x), y) + (second(output, y) if trains_on_both else 0)).backward()
        with torch.no_grad():
            return [
                (first(output := model.eval()(x), y).item(), second(output, y))[0]
                for x, y in loader_of(*classification(8))
            ]

    watched = watch(train)
    losses = [step.loss for step in watched.steps("eval")]
    assert losses == ([None] if trains_on_both else pytest.approx(watched.result))


@pytest.mark.parametrize("loss_of", [F.cross_entropy, nn.CrossEntropyLoss()])
def test_a_validation_loss_with_no_loader_is_recorded_where_its_line_names_the_data(watch, loss_of):
    def train():
        (x, y), (x_test, y_test), losses = classification(), classification(), []
        optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            loss_of(model.train()(x), y).backward()
            optimizer.step()
            with torch.inference_mode():
                loss_of(model.eval()(x), y)
                scores = model(x_test)
                losses.append(loss_of(scores, y_test).item())
        return losses

    watched = watch(train)
    assert [step.step for step in watched.steps()] == [step.step for step in watched.steps("eval")] == [1, 2, 3, 4]
    assert [step.loss for step in watched.steps("eval")] == pytest.approx(watched.result)


def test_a_loss_that_may_be_of_an_earlier_call_is_not_given_as_the_validation_loss(watch):
    def train():
        (x, y), (x_test, y_test), loss_of = classification(), classification(), nn.CrossEntropyLoss()
        model = fit(network(), [(x, y)] * 2, loss_of).eval()
        with torch.no_grad():
            scores = model(x)
            others = model(x_test)
            return loss_of(scores, y), loss_of(others, y_test)

    assert watch(train).steps("eval") == []


@pytest.mark.parametrize("clears_first", [True, False])
def test_the_points_of_a_line_search_are_not_added_up_as_if_they_were_accumulated(watch, clears_first):
    def train():
        def closure():
            if clears_first:
                optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            losses.append(loss.item())
            return loss

        (x, y), losses = classification(), []
        optimizer = torch.optim.LBFGS((model := network()).parameters(), max_iter=5)
        for _ in range(2):
            optimizer.step(closure)
        return losses

    watched = watch(train)
    assert [(step.loss, step.update_loss) for step in watched.steps()] == [(loss, None) for loss in watched.result]


@pytest.mark.parametrize("divisor", [None, 8])
def test_a_summed_validation_loss_is_not_drawn_beside_a_training_loss_that_was_divided(watch, divisor):
    def train():
        model, loss_of = network(), nn.CrossEntropyLoss(reduction="sum")
        fit(model, loader_of(*classification(8)), lambda *args: loss_of(*args) / divisor if divisor else loss_of(*args))
        with torch.no_grad():
            return [loss_of(model.eval()(x), y).item() for x, y in loader_of(*classification(8))]

    watched = watch(train)
    assert [step.loss for step in watched.steps("eval")] == ([None] if divisor else pytest.approx(watched.result))


def test_a_scaler_does_not_put_a_summed_loss_on_another_scale(watch):
    def train():
        model, loss_of, scaler = network(), nn.CrossEntropyLoss(reduction="sum"), torch.amp.GradScaler("cpu")
        for x, y in loader_of(*classification(8)):
            scaler.scale(loss_of(model(x), y)).backward()
        with torch.no_grad():
            return [loss_of(model.eval()(x), y).item() for x, y in loader_of(*classification(8))]

    watched = watch(train)
    assert [step.loss for step in watched.steps("eval")] == pytest.approx(watched.result)


def test_weights_that_a_module_holds_as_plain_tensors_have_a_gradient_norm(watch):
    class FromScratch(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.randn(6, 4, requires_grad=True)

        def forward(self, x):
            return x @ self.weight

    def train():
        model, norms = FromScratch(), []
        for x, y in loader_of(*classification(24)):
            F.cross_entropy(model(x), y).backward()
            norms.append(model.weight.grad.norm().item())
            model.weight.grad = None
        return norms

    watched = watch(train)
    assert [step.gradient_norm for step in watched.steps()] == pytest.approx(watched.result)


@pytest.mark.parametrize("validation", ["shared", "a sum of its own", "without the penalty", "shared up to an if"])
@pytest.mark.parametrize("criterion", [F.cross_entropy, nn.CrossEntropyLoss()])
def test_a_term_beside_a_hand_written_one_is_not_given_as_the_validation_loss(watch, criterion, validation):
    def loss_of(output, y):
        loss = criterion(output, y)
        if validation == "shared up to an if":
            return loss + output.pow(2).mean() if output.requires_grad else loss
        return loss + output.pow(2).mean()

    def train():
        model = fit(network(), loader_of(*classification(8)), loss_of)
        with torch.no_grad():
            x, y = next(iter(loader_of(*classification(8))))
            if validation == "shared":
                loss_of(model(x), y)
            elif validation == "a sum of its own":
                criterion(output := model(x), y) + output.pow(2).mean()
            elif validation == "shared up to an if":
                return pytest.approx(loss_of(model(x), y).item())
            else:
                return pytest.approx(criterion(model(x), y).item())
        return None

    watched = watch(train)
    assert [step.loss for step in watched.steps("eval")] == [watched.result]


class Smoothed(nn.Module):
    def forward(self, scores, y):
        return 0.7 * F.cross_entropy(scores, y) - 0.3 * scores.log_softmax(1).mean()


class Scoring(nn.Linear):
    def forward(self, x, y):
        scores = super().forward(x)
        return {"loss": F.cross_entropy(scores, y), "scores": scores, "spread": scores.std()}


SMOOTHED = Smoothed()


def focal(scores, y):
    plain = F.cross_entropy(scores, y)
    return (1 - (-plain).exp()) ** 2 * plain


@pytest.mark.parametrize(
    ("kind", "loss_of", "is_known"),
    [
        (nn.Linear, lambda model, x, y: SMOOTHED(model(x), y), True),
        (nn.Linear, lambda model, x, y: focal(model(x), y), False),
        (Scoring, lambda model, x, y: -F.logsigmoid(model(x, y)["scores"][:, 0]).mean(), False),
        (Scoring, lambda model, x, y: model(x, y)["loss"] / 1, True),
    ],
)
def test_a_cross_entropy_inside_another_loss_is_not_given_as_the_validation_loss(watch, kind, loss_of, is_known):
    def train():
        optimizer = torch.optim.SGD((model := kind(6, 4)).parameters())
        for x, y in loader_of(*classification(16)):
            loss_of(model, x, y).backward()
            optimizer.step()
        with torch.no_grad():
            return [loss_of(model.eval(), x, y).item() for x, y in loader_of(*classification(8))]

    watched = watch(train)
    assert [step.loss for step in watched.steps("eval")] == (pytest.approx(watched.result) if is_known else [None])
