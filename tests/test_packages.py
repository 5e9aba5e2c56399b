"""The rules of the layout: which package may import which."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [  # a package may import those of earlier layers
    {"problems"},
    {"structures"},
    {"io"},
    {"inputs", "viz"},
    {"transforms"},
    {"loading"},
    {"models"},
    {"evaluation"},
    {"checks", "exporting"},
    {"conversion", "lightning", "fastai_ext"},
    {"cli"},
]
FRAMEWORKS = {"lightning": "lightning", "fastai": "fastai_ext", "fastcore": "fastai_ext"}
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text("utf-8")
    )
    for path in (*ROOT.glob("lit_collate/*/**/*.py"), *ROOT.glob("fastai_ext/*.py"))
}


def package_of(module):
    parts = module.split(".")
    return parts[1] if parts[0] == "lit_collate" and len(parts) > 1 else parts[0]


def imports():
    """Each import in the source: the module it stands in, the module and the name it takes."""
    for source, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                yield from ((source, node.module, alias.name) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((source, alias.name, "") for alias in node.names)


def own_imports():
    for source, module, name in imports():
        imported = f"{module}.{name}" if f"{module}.{name}" in SOURCES else module
        if imported in SOURCES:
            yield source, imported


def test_imports_run_one_way():
    layer = {package: number for number, packages in enumerate(LAYERS) for package in packages}
    backwards = {
        (source, module)
        for source, module in own_imports()
        if package_of(module) != package_of(source)
        and layer[package_of(module)] >= layer[package_of(source)]
    }
    assert backwards == {("lit_collate.structures.batch", "lit_collate.viz.drawing")}  # show()


def test_no_modules_import_each_other_in_a_circle():
    graph = graphlib.TopologicalSorter()
    for source, module in own_imports():
        graph.add(source, module)
    assert set(graph.static_order()) <= set(SOURCES)


def test_only_a_frameworks_own_package_imports_it():
    assert {
        (source, module)
        for source, module, _ in imports()
        if FRAMEWORKS.get(module.partition(".")[0], package_of(source)) != package_of(source)
    } == set()


def test_no_private_name_is_imported_from_our_own_modules():
    ours = [(m, name) for _, m, name in imports() if m.startswith(("lit_collate", "fastai_ext"))]
    assert [(module, name) for module, name in ours if name.startswith("_")] == []


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_each_framework_is_imported_only_when_it_is_used():
    code = (
        "import sys, lit_collate.cli; assert 'torch' not in sys.modules\n"
        "import lit_collate as lc; lc.detection_collate, lc.read_dataset, lc.audit, "
        "lc.VOCMeanAP, lc.build_detector\n"
        "assert not {'lightning', 'fastai'} & set(sys.modules)\n"
        "import fastai_ext.all; assert 'lightning' not in sys.modules"
    )
    result = run(code)
    assert result.returncode == 0, result.stderr


def test_a_missing_fastai_is_explained():
    assert (
        "lit-collate[fastai]"
        in run("import sys; sys.modules['fastai'] = None; import fastai_ext").stderr
    )
