from itertools import product

from tests.sweeps import sample


def test_a_sample_has_every_value_of_every_parameter():
    columns = ["executor", "native"], range(7), [[1], [2], [3]]
    cases = list(product(*columns))
    chosen = [cases[index] for index in sample(cases)]
    assert len(chosen) == 7
    for place, column in enumerate(columns):
        assert all(value in [case[place] for case in chosen] for value in column)


def test_a_sample_of_a_given_size_is_spread_out():
    assert sample([(seed,) for seed in range(16)], 4) == {0, 4, 8, 12}
    assert sample([(seed,) for seed in range(3)], 4) == {0, 1, 2}
