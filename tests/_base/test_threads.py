import threading

import pytest
import torch
from helpers import houses

from dubio._base.randomness import private_randomness
from dubio._base.threads import in_parallel


@pytest.fixture(autouse=True)
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_results_keep_their_order_and_torch_its_threads():
    found = list(in_parallel(lambda item: (item, torch.get_num_threads()), range(20)))
    assert found == [(item, 1) for item in range(20)]
    counts = [torch.get_num_threads()]
    later = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    later.start()
    later.join()
    assert counts == [2, 2]


def test_a_thread_that_holds_the_generator_waits_for_no_other():
    with private_randomness(0):
        assert set(in_parallel(lambda _: threading.get_ident(), range(9))) == {
            threading.get_ident()
        }


def test_many_rows_get_the_answers_of_a_few(house_model):
    X = houses(20_000, seed=2)[0]
    many, few = house_model.predict_interval(X)[::2000], house_model.predict_interval(X[::2000])
    assert (abs(many - few).max(1) < 1e-5 * house_model.predict_dist(X[::2000]).std).all()
