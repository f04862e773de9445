"""A package imports only from lower layers, inside functions too."""

import ast
import pkgutil

import grimp
from support import ROOT

LAYERS = [
    {"cli", "hook"},
    {"adapters", "benchmarks"},
    {"workflows", "evaluation"},
    {"sfm"},
    {"jobs", "training"},
    {"tracks", "visualization", "retrieval"},
    {"matching", "datasets"},
    {"network", "pairs"},
    {"io"},
    {"geometry"},
    {"kernels", "confs"},
    {"utils"},
]


def test_every_package_has_a_layer():
    names = {module.name for module in pkgutil.iter_modules([str(ROOT / "gamma_hloc")])}
    assert names - {"__main__"} == set().union(*LAYERS)


def test_packages_import_only_from_lower_layers():
    layers = [grimp.Layer(*names) for names in LAYERS]
    graph = grimp.build_graph("gamma_hloc", cache_dir=None)
    assert not graph.find_illegal_dependencies_for_layers(layers, containers={"gamma_hloc"})


def test_package_initializers_import_nothing():
    for path in ROOT.glob("gamma_hloc/*/**/__init__.py"):
        if path.parent.name != "cli":
            assert not any(isinstance(x, ast.Import | ast.ImportFrom) for x in ast.walk(ast.parse(path.read_text()))), (
                path
            )
