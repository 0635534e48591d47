import math

import pytest
import torch
from harness import record, to_array
from sampling import assert_independent, assert_same_distribution, draw

import vkdelegate

aten = torch.ops.aten
COUNT = 20_000

SAMPLERS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand_like": lambda x: torch.rand_like(x.T, dtype=torch.bfloat16),
    "uniform": lambda x: aten.uniform(x, -3, 0.5),
    "randn": lambda x: torch.randn(x.shape, generator=None),
    "randn_like": lambda x: torch.randn_like(x.half()),
    "normal": lambda x: (torch.normal(x * 9, x + 1) - x * 9) / (x + 1),
    "normal around": lambda x: torch.normal(x, 0.1) - x,
    "normal of shape": lambda x: torch.normal(2.0, 3.0, x.shape),
    "normal in place": lambda x: aten.normal_functional(x, -1, 0.2),
    "log_normal": lambda x: aten.log_normal(x, 0.5, 2),
    "exponential": lambda x: aten.exponential(x, 3),
    "cauchy": lambda x: aten.cauchy(x, 1, 2),
    "geometric": lambda x: aten.geometric(x.int(), 0.2),
    "bernoulli": lambda x: torch.bernoulli(x) - x,
    "bernoulli of a number": lambda x: aten.bernoulli.p(x.bool(), 0.3),
    "bernoulli of a row": lambda x: aten.bernoulli.Tensor(x, x[0]) - x[0],
    "dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "randint": lambda x: torch.randint(7, x.shape),
    "randint of any size": lambda x: torch.randint(-(2**62), 2**62, x.shape),
    "randint_like": lambda x: torch.randint_like(x, -3, 300),
    "random": lambda x: aten.random(x.to(torch.int16)),
    "random floats": lambda x: aten.random(x),
    "complex": lambda x: torch.view_as_real(torch.rand_like(torch.complex(x, x))),
    "complex normal": lambda x: torch.view_as_real(aten.normal_functional(x.cfloat(), 1, 2)),
    "all of int64": lambda x: getattr(aten.random, "from")(x.long(), -(2**63), None),
}


@pytest.fixture(autouse=True)
def fixed_seed(monkeypatch):
    monkeypatch.setenv("VKDELEGATE_SEED", "0")


def philox(seed, draw, place):
    words, key = [place, 0, draw, 0], [seed % 2**32, seed >> 32]
    for _ in range(10):
        low, high = divmod(0xD2511F53 * words[0], 2**32), divmod(0xCD9E8D57 * words[2], 2**32)
        words = [high[0] ^ words[1] ^ key[0], high[1], low[0] ^ words[3] ^ key[1], low[1]]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return sum(word << 32 * at for at, word in enumerate(words))


def test_the_bits_are_philox(monkeypatch):
    assert philox(0, 0, 0) == 0x9B00DBD8_BC57AC4C_E169C58D_6627E8D5  # its authors' test vector
    seed, count = 2**64 - 12345, 2**63 - 25
    monkeypatch.setenv("VKDELEGATE_SEED", str(seed))
    floats, integers = draw(lambda: (torch.rand(3, 4).T, torch.randint(count, (50,))))
    assert (floats.T * 2**24).flatten().tolist() == [philox(seed, 1, n) % 2**24 for n in range(12)]
    assert integers.tolist() == [philox(seed, 2, n) * count >> 128 for n in range(50)]


def test_distributions():
    x = torch.rand(COUNT // 100, 100)
    results = draw(lambda x: [sample(x) for sample in SAMPLERS.values()], x)
    for (name, sample), found in zip(SAMPLERS.items(), results, strict=True):
        assert_same_distribution(found, sample(x), name)


def test_ranges_hold_at_their_ends():
    def ends(x):
        narrow = [torch.rand_like(x, dtype=dtype) for dtype in (torch.half, torch.bfloat16)]
        return *narrow, aten.uniform(x, 2**20, 2**20 + 1) - 2**20, torch.bernoulli(x)

    certain = (torch.arange(COUNT) % 2).float()
    *fractions, outcomes = draw(ends, certain)
    assert all(each.min() == 0 and 0.8 < each.max() < 1 for each in fractions)
    assert torch.equal(outcomes, certain)


def test_draws_and_calls_are_independent():
    """Like calls are not lowered once, and a draw is not read after the next has begun."""

    def draws(x):
        first, second, third = (torch.randn_like(x) for _ in range(3))
        return first * 2, second + x, third

    x = torch.zeros(COUNT)
    delegate = record(draws, [x])
    assert_independent(*delegate.run([x.numpy()]), *delegate.run([x.numpy()]))


def test_all_readers_see_one_draw():
    def readers(x):
        noise = torch.randn_like(x)
        later = torch.rand_like(x)
        return noise, noise.T + later * 0, noise - noise.T, noise[:1].expand(9, 40) * 1, noise @ x

    noise, turned, difference, repeated, product = draw(readers, torch.eye(40))
    assert torch.equal(turned, noise.T) and torch.equal(difference, noise - noise.T)
    assert torch.equal(repeated, noise[:1].expand(9, 40)) and torch.equal(product, noise)


def test_small_bindings_change_no_number(restrict):
    def draws(x):
        return torch.rand_like(x), torch.poisson(x)

    rates = torch.full((30, 100), 20.0)
    whole = draw(draws, rates)
    restrict(max_binding_bytes=4096)
    assert all(map(torch.equal, draw(draws, rates), whole))


def test_empty_and_single_draws():
    def draws(x):
        return torch.rand(()), torch.randn(0, 3), torch.randperm(0), torch.multinomial(x, 2, True)

    found = draw(draws, torch.ones(0, 3))
    assert [each.shape for each in found] == [(), (0, 3), (0,), (0, 2)] and 0 < found[0] < 1


def test_randperm():
    (order,) = draw(lambda: torch.randperm(COUNT, dtype=torch.int32))
    assert torch.equal(order.sort().values, torch.arange(COUNT).int())
    assert_independent(order, torch.arange(COUNT))


def test_multinomial(baseline):
    weights = torch.tensor([0, 3, 0, 0.5, 1, 2, 0]) * 1e-20

    def draws(rows):
        with_replacement = torch.multinomial(rows[0], COUNT, True)
        return with_replacement, torch.multinomial(rows, 1), torch.multinomial(rows, 3)

    rows = weights.repeat(COUNT, 1)
    codes = torch.tensor([49, 7, 1])  # a number for each sequence of three
    for found, expected in zip(draw(draws, rows), draws(rows), strict=True):
        assert weights[found].all()
        if found.shape[-1] == 3:
            assert found.sort().values.diff().all()
            found, expected = found @ codes, expected @ codes
        assert_same_distribution(found, expected)


def test_multinomial_of_many_categories():
    weights = torch.rand(2, 40_000) * (torch.rand(40_000) < 0.1) * torch.linspace(0, 3e38, 40_000)
    (found,) = draw(lambda x: torch.multinomial(x, COUNT, True), weights)
    assert weights.gather(1, found).all()
    assert_same_distribution(found, torch.multinomial(weights.double(), COUNT, True))
    assert_independent(*found)


def test_draws_that_take_several_attempts():
    def draws(shapes, rates, trials, chances):
        pairs = torch.stack([shapes, shapes * 2], -1)
        return (
            torch._standard_gamma(shapes),
            torch._sample_dirichlet(pairs)[..., 0],
            torch.poisson(rates),
            torch.binomial(trials, chances),
        )

    parameters = [
        torch.tensor(each)[:, None].repeat(1, COUNT)
        for each in (
            [0.05, 0.7, 1, 6, 1e5],
            [0, 0.3, 9.9, 10, 47.5, 1e7],
            [0.0, 9, 9, 30, 21, 400, 1e6, 1e7],
            [0.5, 0, 1, 0.8, 0.5, 0.93, 4e-6, 0.3],
        )
    ]
    exact = draws(parameters[0], *[each.double() for each in parameters[1:]])
    for kind, (found, expected) in enumerate(zip(draw(draws, *parameters), exact, strict=True)):
        for row in range(len(found)):
            assert_same_distribution(found[row], expected[row].float(), (kind, row))


@pytest.mark.parametrize(
    ("sample", "invalid", "problem"),
    [
        (lambda x: torch.multinomial(x, 1), [-1e-9, math.nan, math.inf], "negative, infinite or"),
        (lambda x: torch.multinomial(x[:, :1], 2, True), [0], "all probabilities are 0"),
        (torch.bernoulli, [-0.1, 1.001, math.nan], "between 0 and 1"),
        (lambda x: torch.normal(0.0, x), [-1, math.nan], "deviation"),
        (torch.poisson, [-1, math.nan], "rate"),
        (torch._standard_gamma, [-1, math.nan], "concentration"),
        (lambda x: torch.binomial(x * 0 + 3, x), [2, math.nan], "between 0 and 1"),
    ],
)
def test_invalid_parameters_are_errors(baseline, sample, invalid, problem):
    valid = torch.full((3, 5), 0.5)
    delegate = record(sample, [valid])
    for value in invalid:
        x = valid.clone()
        x[1, 0] = value
        with pytest.raises(vkdelegate.Error, match=problem):
            delegate.run([to_array(x)])
    delegate.run([to_array(valid)])
