"""Settings for the whole run: a private cache, no search, and no silent skips in CI."""

import gc
import os
import re
import signal
import tempfile
from functools import cache, lru_cache

import pytest

# With every core busy, PyTorch's and NumPy's threads spin for longer than tiny models take. It is
# set before a folder's own conftest imports NumPy, so that sums round as they do in subprocesses.
os.environ["OMP_NUM_THREADS"] = "1"

USUAL_CC = os.environ.get("CC", "cc").removesuffix(" -Og")
TESTS_OF_KERNELS = {"backends", "built", "conformance", "ops"}


def pytest_addoption(parser):
    parser.addoption(
        "--gpu",
        choices=["cuda", "cuda-emulator"],
        default="cuda",
        help="the device for the tests marked gpu: the emulator rehearses them",
    )


def pytest_configure(config):
    # Not a fixture, so that it also holds for whatever test modules do as they are imported.
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    environment.setenv("LUMORA_SEARCH", "0")
    environment.setenv("CC", f"{USUAL_CC} -Og")  # See `kernels_are_built_as_for_users`.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    gc.set_threshold(50_000)  # With PyTorch imported, a full collection takes a second.
    # Tests remove plans, so each of several test processes has a cache of its own.
    if not os.environ.get("LUMORA_CACHE") or hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="lumora-tests-")
        config.add_cleanup(folder.cleanup)
        environment.setenv("LUMORA_CACHE", folder.name)


@pytest.fixture(scope="session", autouse=True)
def first_picks_are_remembered():
    """Many tests compile the same regions afresh, and the cost model would choose alike."""
    from lumora.compiler.search import region_tuner

    descend, known = region_tuner.descend, {}

    def remembered(space, model, max_candidates=float("inf")):
        backend, forms = space.pipeline.backend, space.pipeline.equivalent_forms(space.region)
        problem = space.region.key, *space.sizes.values(), space.is_cold, backend.fingerprint
        key = (*problem, *forms, *model.weights.values(), max_candidates)
        if key not in known:
            known[key] = descend(space, model, max_candidates).asked
        return space(known[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(region_tuner, "descend", remembered)
        yield


@pytest.fixture(scope="session", autouse=True)
def equivalent_forms_are_remembered():
    """Likewise, the e-graph would give the same forms."""
    from lumora.compiler import pipeline

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "equivalent_forms", lru_cache(4096)(pipeline.equivalent_forms))
        yield


@pytest.fixture(scope="session", autouse=True)
def only_tests_that_ask_compile_for_speculation():
    """Tiny models repeat themselves, and the clock would decide which tests got the program."""
    from lumora.models.engine import speculator

    budget = speculator.CompileBudget
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speculator, "CompileBudget", lambda _: budget(float("inf")))
        yield


@pytest.fixture(autouse=True)
def kernels_are_built_as_for_users(request, monkeypatch):
    """Where kernels are the subject, and in slow tests. Others save the C optimiser's time."""
    folders = request.path.relative_to(request.config.rootpath).parts
    if TESTS_OF_KERNELS.intersection(folders) or request.node.get_closest_marker("slow"):
        monkeypatch.setenv("CC", USUAL_CC)


@pytest.fixture(autouse=True)
def small_regions_keep_their_defaults(request, monkeypatch):
    """Picking is most of a small program's compile time. Slow tests and the search's do it."""
    if not request.node.get_closest_marker("slow") and request.path.parent.name != "search":
        monkeypatch.setattr("lumora.compiler.search.fusion_search.NEGLIGIBLE_SECONDS", 1e-3)


GPU = pytest.param("cuda", marks=pytest.mark.gpu(can_be_emulated=True))


# These take long. `make test` gives them only the tests that are marked `everywhere`, and the
# CUDA emulator only those in the folder `conformance`.
OTHERS = ["webgpu", "xla", "hip-emulator-32", "hip-emulator-64", "aarch64"]


@pytest.fixture(params=["cpu", "cuda-emulator", GPU, *OTHERS])
def device(request, monkeypatch, tmp_path_factory):
    """The tests that take this are the conformance suite, which every back end must pass."""
    if request.param != "aarch64":
        return device_named(request)
    from support.outside import ARM, launch_outside

    launch_outside(monkeypatch, tmp_path_factory.mktemp("launches"), *ARM)
    return "cpu"


@pytest.fixture(params=["cuda-emulator", GPU])
def cuda(request):
    return device_named(request)


def device_named(request):
    return request.config.getoption("--gpu") if request.param == "cuda" else request.param


GPU_TEST = re.compile(r"def test\w*\([^)]*\b(device|cuda)\b|mark\.gpu")


@cache
def may_have_gpu_tests(path):
    """Judged from the text of a module, or of those in a folder, without importing anything."""
    if path.is_dir():
        return any(map(may_have_gpu_tests, path.rglob("test_*.py")))
    return path.suffix == ".py" and bool(GPU_TEST.search(path.read_text("utf-8")))


def pytest_ignore_collect(collection_path, config):
    """A machine with a GPU need not have the packages that the other tests import."""
    words = config.getoption("markexpr").split()
    # Every conformance test has a variant for the GPU, so the same modules hold both kinds.
    is_narrow = words[:1] in (["gpu"], ["conformance"]) and "or" not in words
    return True if is_narrow and not may_have_gpu_tests(collection_path) else None


@pytest.fixture(params=["0", pytest.param("2", marks=pytest.mark.slow)], ids="search={}".format)
def with_and_without_search(request, monkeypatch):
    monkeypatch.setenv("LUMORA_SEARCH", request.param)


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu") and not may_have_gpu_tests(item.path):
        raise pytest.UsageError(f"-m gpu would miss {item.nodeid}: let it take `device` or `cuda`")
    if "device" in item.fixturenames:
        item.add_marker("conformance")
        place = item.callspec.params["device"]
        is_central = item.path.parent.name == "conformance"
        is_long = place == "cuda-emulator" and (
            item.get_closest_marker("long_when_emulated") or not is_central
        )
        if is_long or (place in OTHERS and not item.get_closest_marker("everywhere")):
            item.add_marker("elsewhere")


LACKS_GPU = pytest.StashKey()


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import lumora as lm

        name = item.config.getoption("--gpu") if marker.kwargs.get("can_be_emulated") else "cuda"
        if not (status := lm.devices()[name]).usable:
            item.stash[LACKS_GPU] = name == "cuda"  # The emulator must always work.
            pytest.skip(status.description)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.stash.get(LACKS_GPU, False) else refuse_skip(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    # A module that skips as it is imported never gets as far as its marks.
    return refuse_skip((yield))


def refuse_skip(report):
    """CI installs every tool, so a skip or an expected failure there hides a test."""
    if os.environ.get("CI") and report.skipped:
        report.outcome = "failed"
        report.longrepr = f"in CI a test may skip only for want of a GPU: {report.longrepr}"
        vars(report).pop("wasxfail", None)
    return report
