import pytest
import torch
import torch.nn.functional as F

from unidense_pl.adaptation import ridge
from unidense_pl.models.readout import Features, Readout
from unidense_pl.tasks.task import Classes, Masks, Values


def examples(count, coarse):
    return [Features(torch.randn(1, 4, 23, 31), torch.randn(1, 6, 4, 5) if coarse else None) for _ in range(count)]


@pytest.mark.parametrize(("kernel", "coarse"), [(1, 6), (3, 0), (3, 6)])
def test_the_solve_is_least_squares_over_the_labelled_pixels(kernel, coarse, monkeypatch):
    monkeypatch.setattr(ridge, "PENALTIES", [1e-9] * len(ridge.PENALTIES))
    monkeypatch.setattr(ridge, "BAND_PIXELS", 200)
    features, labels = examples(4, coarse), torch.rand(4, 2, 23, 31)
    labels[(torch.rand(4, 1, 23, 31) < 0.4).expand_as(labels)] = torch.nan
    labels[3] = torch.nan
    readout = Readout(2, 4, kernel, coarse)
    with torch.autocast("cpu", torch.bfloat16):
        ridge.solve_readout(readout, Values(2), zip(features, labels[:, None], strict=True))

    def design(example):
        parts = [F.unfold(example.fine, kernel, padding=kernel // 2)[0], torch.ones(1, 23 * 31)]
        if coarse:
            parts.append(F.interpolate(example.coarse, (23, 31), mode="bilinear")[0].flatten(1))
        return torch.cat(parts).T.double()

    rows, targets = torch.cat(list(map(design, features))), labels.permute(0, 2, 3, 1).reshape(-1, 2).double()
    valid = ~targets[:, 0].isnan()
    expected = rows @ torch.linalg.lstsq(rows[valid], targets[valid]).solution
    got = torch.cat([readout(example)[0].flatten(1).T for example in features])
    torch.testing.assert_close(got.double(), expected, atol=1e-4, rtol=0)


def test_fine_inputs_get_their_share_of_the_penalty():
    fine, coarse, labels = torch.randn(1, 4, 9, 9), torch.randn(1, 6, 9, 9), torch.rand(1, 1, 9, 9)
    fine, coarse = (maps - maps.mean((2, 3), keepdim=True) for maps in (fine, coarse))
    equations = ridge.Ridge(Readout(1, 4, 1, 6, fine_penalty=0.02), Values(1))
    equations.add([Features(fine, coarse)], labels)
    readout, _ = equations.solve(penalty=2.0)

    rows = torch.cat([fine, coarse], 1).flatten(2)[0].T
    shares = torch.tensor([0.02] * 4 + [1.0] * 6)
    penalties = 2.0 * shares * 1.01 * rows.square().sum(0)  # the variance, and the floor of a hundredth
    expected = torch.linalg.solve(rows.T @ rows + penalties.diag(), rows.T @ labels.flatten())
    torch.testing.assert_close(torch.cat([readout.fine.weight.flatten(), readout.coarse.weight.flatten()]), expected)


def test_the_penalty_is_small_for_a_clean_signal_and_large_for_noise():
    features = [Features(torch.zeros(1, 1, 8, 8), torch.randn(1, 150, 8, 8)) for _ in range(7)]
    readout, unseen = Readout(1, 1, 1, 150), features.pop()
    ridge.solve_readout(readout, Values(1), ((f, f.coarse[:, :1]) for f in features))
    assert (readout(unseen) - unseen.coarse[:, :1]).abs().max() < 0.01
    ridge.solve_readout(readout, Values(1), ((f, torch.randn(1, 1, 8, 8)) for f in features))
    assert readout(unseen).std() < 0.15  # plain least squares gives 0.8


@pytest.mark.parametrize("task", [Masks(1), Classes(2)])
def test_classes_get_calibrated_logits(task):
    features = examples(9, coarse=False)
    truths = [3 * example.fine[:, :1] - 1 for example in features]
    labels = [torch.bernoulli(logit.sigmoid()) for logit in truths]
    readout = Readout(task.channels, 4, 1)
    ridge.solve_readout(readout, task, zip(features, labels, strict=True))
    output = readout(features[0])
    logit = output if task.channels == 1 else output.diff(dim=1)
    assert (logit.sigmoid() - truths[0].sigmoid()).abs().mean() < 0.03


def test_a_class_in_one_fold_keeps_its_weights_in_that_folds_readout():
    system = ridge.Ridge(Readout(3, 4, 1), Classes(3))
    for most in (3, 2, 2):
        system.add([Features(torch.randn(1, 4, 8, 8))], torch.randint(most, (1, 1, 8, 8)).float())
    whole, held_out = system.solve(0.1)
    same = [(readout.fine.weight == whole.fine.weight).flatten(1).all(1).tolist() for readout in held_out]
    assert same == [[False, False, True], [False] * 3, [False] * 3]
