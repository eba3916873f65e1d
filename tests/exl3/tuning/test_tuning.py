"""The tuner's choice, cache and fallback, with a scripted clock."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from dspark.drafter import Drafter
from dspark.drafter.checks.synthetic import named_weights
from dspark.exl3 import selection
from dspark.exl3.backends.exllamav3 import Exllamav3Backend, MeasuredBackend
from dspark.exl3.backends.exllamav3 import backend as exllamav3_backend
from dspark.exl3.backends.exllamav3 import products as exllamav3_products
from dspark.exl3.backends.triton import TritonBackend
from dspark.exl3.backends.triton.plans import Plan, Plans
from dspark.exl3.formats.random import random_matrix
from dspark.exl3.launch import intercept_launches
from dspark.exl3.tuning import race as race_module
from dspark.exl3.tuning import tuner as tuner_module
from dspark.exl3.tuning import tuner_for
from dspark.exl3.tuning.products import Survey, tune_cases
from dspark.exl3.tuning.race import race, time_on_card
from dspark.exl3.tuning.store import Store, Verdict, describe_machine
from support import exllamav3_stand_in
from support.commands import run, run_json
from support.products import EXACT, random_choices, random_expert
from support.scripted_tuning import MACHINE, ScriptedClock

CPU = torch.device("cpu")
ONE, TWO, FOUR, EIGHT = map(Plan, (1, 2, 4, 8))


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def winner(costs, noise=0.0, races=1):
    clock = ScriptedClock(lambda work: work(), noise)
    works = {name: lambda cost=cost: cost for name, cost in costs.items()}
    return [race(works, clock, 0.03).winner for _ in range(races)]


def test_the_fastest_wins_only_by_a_margin():
    assert winner({"default": 100, "good": 90, "best": 80, "slow": 200}) == ["best"]
    assert winner({"default": 100, "close": 98}) == ["default"]


def test_noise_neither_displaces_the_default_nor_hides_a_real_gain():
    assert set(winner(dict.fromkeys("abcd", 100), noise=0.3, races=300)) == {"a"}
    assert set(winner({"a": 100, "b": 90, "c": 100}, noise=0.02, races=50)) == {"b"}


def test_a_card_that_speeds_up_favours_nobody():
    def warming(works, order):
        return 100 * 0.96 ** np.arange(len(order))

    assert race(dict.fromkeys("abc", print), warming, 0.03).winner == "a"


class Product:
    """It is slower the more tiles it takes, unless `costs` says otherwise."""

    ran = []  # noqa: RUF012

    def __init__(self, shape="square", broken=(), wrong=()):
        self.plans = Plans(shape, lambda rows: [ONE] if rows <= 8 else [FOUR, TWO, EIGHT])
        self._broken, self._wrong = broken, wrong

    def __call__(self, x):
        plan = self.plans.choose(len(x))
        if plan in self._broken:
            raise RuntimeError("out of resource: shared memory")
        self.ran.append((self, plan))
        return torch.nextafter(x, x + 1) if plan in self._wrong else x.clone()


def tiles_of(work):
    Product.ran.clear()
    work()
    return sum(plan.tiles for _, plan in Product.ran)


def tune(tuner, *products, rows=(20,)):
    """The first product's plan for each row count."""
    survey = Survey()
    for product in products:
        for count in rows:
            survey.watch(product)(torch.ones(count, 4))
    tune_cases(survey.cases, tuner)
    return [products[0].plans.choose(count) for count in rows]


def test_products_of_one_shape_run_in_turn_and_share_the_choice():
    clock, products = ScriptedClock(tiles_of), [Product(), Product()]
    assert tune(clock.tuner(), *products) == [TWO]
    assert [product for product, _ in Product.ran] == products
    assert (products[1].plans.choose(17), products[1].plans.choose(33), clock.races) == (TWO, FOUR, 1)


def test_a_later_start_measures_nothing_unless_asked():
    tune(ScriptedClock(tiles_of).tuner(), Product())
    contrary = ScriptedClock(lambda work: 100 - 10 * tiles_of(work))
    assert tune(contrary.tuner(), Product()) == tune(contrary.tuner(seconds=0), Product()) == [TWO]
    assert contrary.races == 0
    assert tune(contrary.tuner(afresh=True), Product()) == tune(contrary.tuner(), Product()) == [EIGHT]


@pytest.mark.parametrize("field", MACHINE)
def test_another_machine_has_its_own_choices(field):
    clock = ScriptedClock(tiles_of)
    tune(clock.tuner(), Product())
    assert tune(clock.tuner(seconds=0, machine=MACHINE | {field: "other"}), Product()) == [FOUR]
    assert tune(clock.tuner(seconds=0), Product()) == [TWO]


def test_the_budget_goes_to_the_fewest_rows_and_the_next_start_continues():
    clock, rows = ScriptedClock(tiles_of), (100, 12, 30)
    assert tune(clock.tuner(seconds=2), Product(), rows=rows) == [FOUR, TWO, TWO]
    assert tune(clock.tuner(seconds=2), Product(), rows=rows) == [TWO, TWO, TWO]
    assert clock.races == 3


@pytest.mark.parametrize(
    ("faults", "chosen", "reason"),
    [
        ({"broken": [TWO]}, FOUR, "shared memory"),
        ({"wrong": [TWO]}, FOUR, "bits differ"),
        ({"wrong": [FOUR, TWO]}, EIGHT, "bits differ"),
        ({"wrong": [FOUR, TWO, EIGHT]}, ONE, "bits differ"),
    ],
)
def test_a_candidate_that_fails_or_differs_is_dropped(caplog, faults, chosen, reason):
    clock = ScriptedClock(tiles_of)
    assert tune(clock.tuner(), Product(**faults)) == tune(clock.tuner(seconds=0), Product()) == [chosen]
    assert reason in caplog.text


@pytest.mark.parametrize(("error", "retried"), [(RuntimeError, False), (torch.OutOfMemoryError, True)])
def test_a_failed_race_leaves_the_defaults(caplog, error, retried):
    def failing(work):
        work()
        raise error("CUDA error\nand much advice")

    broken = ScriptedClock(failing)
    assert tune(broken.tuner(), Product(), rows=(12, 30)) == [FOUR, FOUR]
    assert (broken.races, "CUDA error)" in caplog.text) == (1, True)
    assert tune(ScriptedClock(tiles_of).tuner(), Product(), rows=(12, 30)) == [TWO if retried else FOUR, TWO]


@pytest.mark.parametrize("error", [RuntimeError, torch.OutOfMemoryError])
def test_a_failed_race_does_not_bring_back_a_default_that_was_dropped(error):
    def failing(work):
        raise error("CUDA error")

    assert tune(ScriptedClock(failing).tuner(), Product(wrong=[FOUR])) == [TWO]
    assert tune(ScriptedClock(failing).tuner(seconds=0), Product()) == [TWO]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[:-20],
        lambda text: "\udcff",
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: text.replace('"format_version": 1', '"format_version": 2'),
        lambda text: text.replace('"winner": "16x128"', '"winner": "a plan of long ago"'),
        lambda text: text.replace('"winner": "16x128"', '"winner": []'),
        lambda text: json.dumps(json.loads(text) | {"choices": {"square; 32 rows": 3}}),
    ],
)
def test_a_spoilt_file_is_ignored_and_then_replaced(spoil):
    clock = ScriptedClock(tiles_of)
    tune(tuner := clock.tuner(), Product())
    tuner.store.path.write_text(spoil(tuner.store.path.read_text()), errors="surrogateescape")
    assert [tune(clock.tuner(seconds), Product()) for seconds in (0, 9, 0)] == [[FOUR], [TWO], [TWO]]


@pytest.mark.parametrize("obstacle", ["a file in the way", "a read-only disk", "no home"])
def test_choices_that_cannot_be_saved_still_apply(cache, monkeypatch, caplog, obstacle):
    def refuse(*args):
        raise RuntimeError if obstacle == "no home" else OSError(30, "Read-only file system")

    if obstacle == "a file in the way":
        cache.touch()
    elif obstacle == "no home":
        monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(Path, "home" if obstacle == "no home" else "replace", refuse)
    assert tune(ScriptedClock(tiles_of).tuner(), Product(), rows=(12, 30)) == [TWO, TWO]
    assert caplog.text.count("XDG_CACHE_HOME") == 1
    assert not list(cache.glob("**/*.*"))


def test_replicas_that_save_at_once_keep_the_file_whole_and_each_others_choices(caplog):
    stores = {name: Store(MACHINE) for name in "abcd"}

    def save(name, numbers=range(20)):
        for number in numbers:
            stores[name].save(f"{name}{number}", Verdict(name, {}))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, stores))
    for name in stores:
        save(name, [20])
    later = Store(MACHINE)
    assert all(later.winner(f"{name}{number}") == name for name in stores for number in range(21))
    assert (list(later.path.parent.iterdir()), caplog.text) == ([later.path], "")


@pytest.mark.parametrize("seconds", [-1, float("nan"), "30", None])
def test_a_wrong_budget_is_refused(seconds):
    with pytest.raises(ValueError, match="0 or more seconds"):
        Drafter.load("demo", tune_seconds=seconds)


@pytest.fixture
def pretend_card(monkeypatch):
    """CUDA's calls, on a timeline that only queued work advances. Gives the list of what was queued."""
    queue = []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at, self.synchronize = len(queue), lambda: queue.append("wait")

        def elapsed_time(self, end):
            assert queue[-1] == "wait"
            return sum(queue[self.at : end.at])

    def zeros(count, dtype, device):
        return SimpleNamespace(sum=lambda: queue.append(f"read {count * dtype.itemsize >> 20} MiB"))

    card = SimpleNamespace(name="NVIDIA RTX 5090", multi_processor_count=170, L2_cache_size=96 << 20)
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch, "zeros", zeros)
    monkeypatch.setattr(race_module, "capturer_for", lambda device: lambda work: lambda: queue.append(work()))
    return queue


def test_the_cards_clock_empties_l2_before_each_work_and_leaves_that_untimed(pretend_card):
    assert time_on_card(torch.device("cuda"), [lambda: 0.5, lambda: 2], [1, 0]) == [2000, 500]
    assert pretend_card == ["read 192 MiB", 2, "read 192 MiB", 0.5, "wait"]


def test_a_card_is_known_by_its_name_driver_and_triton(pretend_card, monkeypatch, cache):
    banner = "| NVIDIA-SMI 580.65.06    Driver Version: 580.65.06    CUDA Version: 13.0 |"
    monkeypatch.setattr("torch.utils.collect_env.run", lambda command: (0, banner, ""))
    tuner = tuner_for(torch.device("cuda"), 9)
    assert tuner.decide("key", ["a", "b"], lambda: tuner.race({"a": lambda: 2, "b": lambda: 1}, 0.03)) == "b"
    [path] = cache.glob("dspark/tuning/nvidia-rtx-5090-*.json")
    stored = json.loads(path.read_text())
    assert stored["choices"] == {"key": {"winner": "b", "microseconds": {"a": 2000, "b": 1000}}}
    assert (stored["format_version"], stored["machine"]["driver"]) == (1, "580.65.06")
    monkeypatch.setattr("torch.utils.collect_env.run", lambda command: (127, "", "not found"))
    assert describe_machine(torch.device("cuda")) == stored["machine"] | {"driver": "unknown"}


@pytest.fixture
def launches(monkeypatch):
    """Triton's launches are listed and not run, and what they would write reads as zeros."""
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        allocate = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, _new=allocate, **options: _new(*args, **options).zero_()
        )
    with intercept_launches((listed := []).append):
        yield listed


def product_tiles(launches, work):
    launches.clear()
    work()
    return [launch.kwargs["TILES"] for launch in launches if launch.name.endswith("_product")]


@pytest.mark.parametrize("name", ["tiny", "tiny-dense"])
def test_a_drafter_is_tuned_before_its_graphs_are_captured(launches, name):
    clock = ScriptedClock(lambda work: sum(product_tiles(launches, work)))

    def tiles_of_a_draft(seconds):
        backend, tuner = TritonBackend(CPU, torch.bfloat16), clock.tuner(seconds)
        drafter = Drafter(named_weights(name), backend, CPU, torch.bfloat16, slots=4, tuner=tuner)
        storage = drafter.probe.storage
        live = storage.ring[:, :4].fill_(3), storage.pool[:, storage.first_page :].fill_(3)
        drafter.capture(batch_sizes=[4], insert_rows=[8])
        assert all((cells == 3).all() for cells in live)
        return product_tiles(launches, lambda: drafter.draft(range(4), [1] * 4, [-1] * 4))

    untuned, tuned, races = tiles_of_a_draft(0), tiles_of_a_draft(1000), clock.races
    assert (untuned.count(1), tuned.count(1) > 3) == (0, True)
    assert (tiles_of_a_draft(1000), clock.races) == (tuned, races)


def test_the_command_measures_afresh_and_says_what_is_left(launches, monkeypatch):
    clock = ScriptedClock(lambda work: sum(product_tiles(launches, work)))
    arguments = ("tune", "--synthetic", "tiny", "--device", "cpu", "--slots", 2, "--seconds", 3)
    with pytest.raises(ValueError, match="only a CUDA card"):
        run_json(*arguments)
    monkeypatch.setattr(
        "dspark.exl3.tuning.tuner_for", lambda _, seconds, afresh: clock.tuner(seconds, afresh=afresh)
    )
    monkeypatch.setattr("dspark.drafter.loading.select_backend", lambda *_: TritonBackend(CPU, torch.float32))
    first, second = run_json(*arguments), run_json(*arguments)
    assert (first, len(first["choices"]), clock.races) == (second, 3, 6)
    assert first["untimed"]
    assert json.loads(Path(first["file"]).read_text())["choices"] == first["choices"]
    output = run(*arguments).stdout
    assert all(text in output for text in ("chosen µs", "raise --seconds", "safe to delete"))


class Ours:
    """Stands in for the Triton back end, whose kernels can't run here."""

    name, grouped_linear = "triton", None
    linear, expert_bank = staticmethod(EXACT.linear), staticmethod(EXACT.expert_bank)


@pytest.fixture
def theirs(monkeypatch, tmp_path):
    exllamav3_stand_in.install(monkeypatch, tmp_path)
    monkeypatch.setattr(exllamav3_backend, "probe", lambda *_: None)
    backend = Exllamav3Backend(CPU, torch.bfloat16)
    backend.triton = Ours()
    return backend


def is_theirs(product):
    return isinstance(product, exllamav3_products.Gemms | exllamav3_products.Bank)


def their_clock(cost_by_rows):
    """Ours always takes 100."""
    return ScriptedClock(lambda work: cost_by_rows[len(work.args[0])] if is_theirs(work.func) else 100)


@pytest.mark.parametrize(
    ("costs", "taken"),
    [((80, 100, 105), True), ((95, 50, 50), False), ((50, 50, 130), False), ((120,), False)],
)
def test_auto_takes_exllamav3_where_it_is_clearly_faster_and_says_so(theirs, caplog, costs, taken):
    clock = their_clock(dict(zip((6, 24, 96), costs, strict=False)))
    matrix = random_matrix("exl3", 128, 128)
    for seconds, expected in ((0, False), (9, taken), (0, taken)):
        backend = MeasuredBackend(theirs, CPU, clock.tuner(seconds))
        assert is_theirs(backend.linear([matrix])) == expected
        assert backend.name == ("exllamav3" if expected else "triton")
    assert ("batch mates" in caplog.text) == taken
    assert not is_theirs(backend.linear([matrix], wide_sums=True))
    assert not is_theirs(backend.linear([random_matrix("exl3", 128, 256)]))


def test_a_bank_is_judged_by_a_sample_and_then_loaded_whole(theirs, monkeypatch):
    monkeypatch.setattr("dspark.exl3.backends.exllamav3.measured._SAMPLE_EXPERTS", 3)
    clock, routed, shared = (
        their_clock({6: 50, 24: 50, 96: 50}),
        [random_expert() for _ in range(5)],
        random_expert(),
    )
    backend, inputs = (
        MeasuredBackend(theirs, CPU, clock.tuner()),
        (torch.randn(4, 128), *random_choices(4, 5, 5)),
    )
    bank = backend.expert_bank(iter(routed), shared, 10.0)
    assert is_theirs(bank)
    assert torch.allclose(bank(*inputs), EXACT.expert_bank(routed, shared, 10.0)(*inputs), atol=2e-2)
    assert not is_theirs(backend.expert_bank(iter(routed), shared, 2.0))
    assert not is_theirs(backend.expert_bank([routed[0], random_expert(bits=2)], shared, 10.0))


def test_a_fast_but_wrong_exllamav3_is_passed_over(theirs, caplog):
    theirs._extension.exl3_gemm = lambda x, trellis, out, *rest: out.zero_()
    tuner = their_clock({6: 1, 24: 1, 96: 1}).tuner()
    assert not is_theirs(MeasuredBackend(theirs, CPU, tuner).linear([random_matrix("exl3", 128, 128)]))
    assert "off by 1" in caplog.text
    assert tuner.seconds_left > 0


def test_auto_never_takes_exllamav3_unmeasured(theirs, monkeypatch):
    """`Exl3Linear` asks for float32."""
    package = "dspark.exl3.backends.exllamav3"
    monkeypatch.setattr(f"{package}.Exllamav3Backend", lambda *_: theirs)
    monkeypatch.setattr("dspark.exl3.backends.triton.TritonBackend", lambda *_: Ours)
    monkeypatch.setattr(tuner_module, "describe_machine", lambda device: MACHINE)
    assert selection.select_backend("cuda", torch.float32) is Ours
    assert not is_theirs(
        selection.select_backend("cuda", torch.bfloat16).linear([random_matrix("exl3", 128, 128)])
    )


@pytest.mark.gpu
def test_on_a_card_no_candidate_is_dropped_and_drafts_keep_their_bits(caplog):
    device = torch.device("cuda", 0)

    def draft(tuner):
        backend = TritonBackend(device, torch.bfloat16)
        drafter = Drafter(named_weights("tiny"), backend, device, torch.bfloat16, slots=8, tuner=tuner)
        drafter.capture(batch_sizes=[1, 8], insert_rows=[8])
        return drafter.draft(range(8), range(8), [-1] * 8).margins

    untuned, tuned = draft(tuner_for(device)), draft(tuner := tuner_for(device, 600))
    assert torch.equal(untuned, tuned)
    assert all(time > 0 for verdict in tuner.store.made.values() for time in verdict.microseconds.values())
    assert tuner.store.made
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
