import gc
import os
import re

import pytest
import torch
from hypothesis import HealthCheck, settings

import tests.interpreter  # noqa: F401
from tests import shapes
from tests.ranks import Pool
from tests.runs import PROSE, TINY
from turnout import _library as library

os.environ["HF_HUB_OFFLINE"] = "1"
USUAL_GC_THRESHOLD = gc.get_threshold()
gc.set_threshold(50_000)  # walking the libraries' objects would take a tenth of the time
shapes.install()
VARIANTS = library.runnable_variants()
# The quick tests take the variant that users of this processor get, and the one that every processor runs.
EACH_VARIANT = [
    pytest.param(name, marks=() if name in (VARIANTS[0], "portable") else pytest.mark.slow)
    for name in VARIANTS
]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# Tests and cases that take seconds each. `make test-slow` runs them, so that `make test` stays short.
SLOW = re.compile(
    r"""(?x)
      test_ranks_send_the_planned_bytes
    | test_any_layout_loads_what_any_other_saved\[\((None|\(2,.2|\(4)
    | test_outputs_gradients_norms_and_records_are_those_of_one_process\[shape[12]
    | test_with_fsdp\[.*shape[12]
    | test_other_rules_dtypes_and_modes.*compiled
    | test_an_interrupted_search_leaves_no_model_and_resumes
    | test_the_sizes_that_the_search_counts_on_are_those_of_the_result\[(nemotron|qwen)
    | test_speculation_gives_the_greedy_text.*preset
    | test_generating_drops_nothing
    | test_mtp_modules_are_logged_recorded_and_used_to_speculate
    | test_it_learns_resumes_bit_for_bit_and_generates\[(switch|motif|hybrid|kimi)
    | test_resuming_continues_bit_for_bit.*flags1
    | test_a_sigterm_that_follows_a_failure_lets_it_be_named
    | test_a_run_whose_disk_fills
    | test_a_folder_with_a_published_model_s_name
    | test_bare_numbers_do_not_wait_for_torch
    | test_this_machine_is_measured
    | test_any_knowledge_gives_a_table_and_a_page\[(motif|deepseek)
    | test_the_always_on_floor\[16
    | test_the_bottleneck_moves_with_the_scale
    | test_memory_does_not_grow_with_the_t
    | test_without_transformers_it_names_the_extra
    | test_a_compiled_model_compiles_once_watched_and_once_not
    | test_one_compilation_serves_every_routing_and_mask\[(expert|noisy|gshard|switch)
    | test_it_compiles_and_takes_no_tokens
    | test_the_tiles_cover_a_stable_sort_once
    | test_bits_do_not_depend_on_the_threads\[portable
    | test_quantiles_resolve_the_small_scores_of_many_experts
    | test_it_converges_to_the_geometric_or_the_arithmetic_mean\[forward
    | test_a_search_meets_its_budgets_and_its_model_runs_everywhere
    | test_an_impossible_budget_names_the_smallest_before_calibration
    | test_a_transformers_model_trains_in_balance_resumes_and_exports
    | test_a_run_under_a_name_that_is_not_utf8
    | test_an_mtp_layer_loses_whole_hidden_units
    | test_a_config_under_another_name_and_with_a_byte_order_mark
    | test_a_link_to_a_folder_that_is_not_there_yet.*\[(distill|upcycle|train|audit)
    | test_a_hybrid_can_lose_its_only_mamba
    | test_healing_brings_a_pruned_run_closer_to_its_parent
    | test_a_compressed_model_is_planned_as_it_is
    | test_an_unbiased_router_raises_nothing.*896
    """
)
# The longest cases of slow tests. Each has a shorter sibling that stays in `make test-slow`.
EXHAUSTIVE = re.compile(
    r"test_random_problems\[triton\]"
    r"|test_sliced_and_transposed_inputs\[triton-(33-1025|1025-7-torch.float32)"
    r"|test_a_killed_rank_ends_the_job.*\[(0-|1-2)"
    r"|test_a_run_resumes_on_any_layout"
    r"|test_every_candidate_with_sizes_past_its_blocks\[128 rows-[123]"
    r"|test_ranks_give_the_gradient_of_one_process\[4\]"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW.match(item.name):
            item.add_marker(pytest.mark.slow)
        if EXHAUSTIVE.match(item.name):
            item.add_marker(pytest.mark.exhaustive)


def pytest_collection_finish():
    gc.freeze()  # commands collect garbage before they move their result, and need not walk the libraries


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def fresh_compiler():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The working folder, with a text and the config of a tiny run."""
    (tmp_path / "prose.txt").write_text(PROSE, encoding="utf-8")
    (tmp_path / "tiny.toml").write_text(TINY)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def reload_library():
    def forget():
        library.load_library.cache_clear()
        library._missing_kernel.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture(params=EACH_VARIANT)
def variant(request, monkeypatch, reload_library):
    monkeypatch.setenv(library.VARIANT_VARIABLE, request.param)
    assert library.load_library().variant == request.param
    return request.param


def _backend_fixture(*names):
    @pytest.fixture(params=[*names, *EACH_VARIANT])
    def fixture(request, monkeypatch, reload_library):
        if request.param not in VARIANTS:
            return request.param
        monkeypatch.setenv(library.VARIANT_VARIABLE, request.param)
        return "native"

    return fixture


# Each also gives the native back end, in every variant that this processor runs.
backend = _backend_fixture("reference", "torch", pytest.param("triton", marks=pytest.mark.slow))
kernel = _backend_fixture(pytest.param("triton", marks=pytest.mark.slow))


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=["torch", *EACH_VARIANT])
def routing_code(request, monkeypatch, reload_library):
    """Choosing and counting in PyTorch, and in every variant of the compiled library."""
    if request.param == "torch":
        monkeypatch.setattr(library, "_path", lambda variant: None)
    else:
        monkeypatch.setenv(library.VARIANT_VARIABLE, request.param)
    assert bool(library.missing_kernel()) == (request.param == "torch")


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory):
    """`on_ranks(size, function, ...)` calls it in that many processes, and gives each one's result."""
    pools = {}

    def run(size, function, *arguments, **options):
        if size not in pools:
            pools[size] = Pool(tmp_path_factory.mktemp("ranks") / "store", size)
        try:
            return pools[size].run(function, arguments, options)
        except BaseException:
            pools.pop(size).stop()  # the other ranks may be waiting in a collective
            raise

    yield run
    for pool in pools.values():
        pool.stop()


@pytest.fixture
def usual_garbage_collection():
    """For a test of peak memory, which would otherwise count garbage that a user's process collects."""
    raised = gc.get_threshold()
    gc.set_threshold(*USUAL_GC_THRESHOLD)
    yield
    gc.set_threshold(*raised)
